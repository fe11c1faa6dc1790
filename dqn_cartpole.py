# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.5.1", "gymnasium[classic-control]", "matplotlib", "filelock", "tqdm"]
# ///
"""Double DQN with n-step returns, for Gymnasium's discrete actions.

    python dqn_cartpole.py
    python dqn_cartpole.py --evaluate runs/NAME --render

After Mnih et al. 2015, van Hasselt et al. 2016 and Dabney et al. 2021.
To edit, start at `QNetwork`, `update` or `make_env`.
"""

import argparse
import copy
import csv
import json
import math
import os
import random
import re
import shlex
import signal
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from filelock import FileLock, Timeout
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm, utils


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    flag, count, share = parser.add_argument, number(int, 1), number(float, 0, 1)
    flag("--env-id", default="CartPole-v1", help="ID or module:ID")
    flag("--env-kwargs", action=Keywords, nargs="+", default={}, help="KEY=VALUE")
    flag("--max-episode-steps", type=count, help="another time limit")
    flag("--total-timesteps", type=count, default=160_000, help="the budget")
    flag("--target-return", type=number(float), help="stop at this mean")
    flag("--check-every", type=count, default=20_000, help="in steps")
    flag("--check-episodes", type=count, help="10, or 50 with a target")
    flag("--eval-episodes", type=count, default=100, help="in the final score")
    flag("--render", action="store_true", help="show the result")
    flag("--capture-video", action="store_true", help="write policy.gif")
    flag("--num-envs", type=count, default=32, help="stepped together")
    flag("--hidden-size", type=count, default=128, help="width of a layer")
    flag("--learning-rate", type=number(float, 1e-12), default=0.002, help="at first")
    flag("--buffer-size", type=count, default=100_000, help="transitions")
    flag("--batch-size", type=count, default=256, help="transitions")
    flag("--gamma", type=share, default=0.995, help="discount")
    flag("--n-step", type=count, default=8, help="rewards in a target")
    flag("--reward-unit", type=number(float, 1e-12), help="None measures it")
    flag("--tau", type=share, default=0.2, help="the target network's step")
    flag("--start-e", type=share, default=1.0, help="first epsilon")
    flag("--end-e", type=share, default=0.07, help="last epsilon")
    flag("--exploration-fraction", type=share, default=0.2, help="of the budget")
    flag("--learning-starts", type=number(int, 0), default=2000, help="steps")
    flag("--updates", type=count, default=1, help="in each round")
    flag("--update-after", choices=["step", "episode"], default="step")
    flag("--selective-replay", action="store_true", help="store part of an episode")
    flag("--shape-reward", action="store_true", help="for CartPole")
    return complete(parse_run(parser, argv, task=lambda args: args.env_id))


class QNetwork(nn.Module):
    def __init__(self, obs_size: int, num_actions: int, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(obs_size, width),
            nn.LayerNorm(width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.LayerNorm(width),
            nn.ReLU(),
        )
        self.head = nn.Linear(width, num_actions)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)  # no action has a head start

    def forward(self, obs: Tensor) -> Tensor:
        return 10 * self.head(self.body(obs))  # small steps soon reach 100


class Agent(nn.Module):
    def __init__(self, obs_size: int, num_actions: int, width: int) -> None:
        super().__init__()
        self.network = QNetwork(obs_size, num_actions, width).eval()
        self.mean = nn.Buffer(torch.zeros(obs_size))
        self.std = nn.Buffer(torch.ones(obs_size))

    def forward(self, obs: Tensor) -> Tensor:
        return self.network((obs.float() - self.mean) / self.std)

    def standardise_on(self, obs: Tensor) -> None:
        std, mean = torch.std_mean(obs.float(), dim=0, correction=0)
        is_flag = ((obs == 0) | (obs == 1)).all(dim=0)  # scaled, a rare one is huge
        self.mean.copy_(torch.where(is_flag, 0, mean))
        self.std.copy_(torch.where(is_flag | (std <= 1e-6 * mean.abs()), 1, std))

    def act(self, obs: np.ndarray, mask: np.ndarray) -> np.ndarray:
        values = self(torch.from_numpy(obs).to(self.mean)).numpy(force=True)
        return np.where(mask, values, -np.inf).argmax(axis=1)

    def probe(self) -> Tensor:  # to notice an edited network
        noise = torch.arange(8 * len(self.mean)).sin().view(8, -1)
        return self.eval()(self.mean + self.std * noise.to(self.mean))


def update(batch: Namespace, online: Agent, target: Agent, optimizer: Any, tau: float) -> dict:
    with torch.no_grad():  # one network picks an action, the other values it
        legal_values = torch.where(batch.next_mask, online(batch.next_obs), -math.inf)
        best = legal_values.argmax(dim=1, keepdim=True)
        next_value = target(batch.next_obs).gather(1, best).squeeze(1)
        td_target = batch.reward + batch.discount * next_value

    online.train()  # in case you add BatchNorm or Dropout
    q = online(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
    online.eval()
    loss = nn.functional.mse_loss(q, td_target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    for follower, leader in zip(target.parameters(), online.parameters(), strict=True):
        follower.data.lerp_(leader.data, tau)
    for old, new in zip(target.buffers(), online.buffers(), strict=True):
        old.copy_(new)
    return {"td_loss": loss.detach(), "q_values": q.detach().mean()}


class ReplayBuffer:
    def __init__(self, size: int, n_step: int, gamma: float) -> None:
        self.size, self.gamma, self.added = size, gamma, 0
        self.window: deque = deque(maxlen=n_step)
        self.columns: dict = {}

    def add(self, step: Namespace) -> None:
        self.window.append(step)
        first = self.window[0]
        if len(self.window) != self.window.maxlen or not first.keep:
            return
        # Fold n steps into one. Stop at an episode's end, and before a random action,
        # which says nothing of the greedy one. Value lives on past a time limit.
        reward, discount, cut = np.zeros(1), np.ones(1), False
        obs, mask = step.next_obs, step.next_mask
        for later in reversed(self.window):
            last, cut = later.done | cut, later.strayed
            reward = later.reward + self.gamma * np.where(last, 0, reward)
            discount = self.gamma * np.where(last, ~later.terminated, discount)
            obs = np.where(last[:, None], later.next_obs, obs)
            mask = np.where(last[:, None], later.next_mask, mask)
        rows = {"obs": first.obs, "action": first.action, "next_obs": obs, "next_mask": mask}
        self.store(rows | {"reward": np.float32(reward), "discount": np.float32(discount)})

    def store(self, rows: dict) -> None:
        for name, x in rows.items():
            if name not in self.columns:
                self.columns[name] = np.zeros((self.size, *x.shape[1:]), x.dtype)
            self.columns[name][(self.added + np.arange(len(x))) % self.size] = x
        self.added += len(rows.get("obs", []))

    def sample(self, count: int, rng: Any, device: str) -> Namespace:
        rows = rng.integers(min(self.added, self.size), size=count)
        return Namespace(**{k: torch.tensor(x[rows]).to(device) for k, x in self.columns.items()})

    def reward_size(self) -> float | None:
        sizes = np.abs(self.columns["reward"])
        return float(np.median(sizes[sizes > 0])) if sizes.any() else None

    def state_dict(self) -> dict:
        oldest_first = np.arange(max(self.added - self.size, 0), self.added) % self.size
        return {name: torch.tensor(x[oldest_first]) for name, x in self.columns.items()}

    def load_state_dict(self, columns: dict) -> None:
        self.store({name: x.numpy() for name, x in columns.items()})


def explore(best: Any, mask: Any, epsilon: float, push: Any, rng: Any) -> np.ndarray:
    action, steps_left = push  # a lasting action finds more than jitter
    chance = epsilon / (epsilon + (1 - epsilon) * 3.8)  # a push's mean length
    new = (steps_left == 0) & (rng.random(len(best)) < chance)
    steps_left[new] = rng.zipf(2, new.sum()).clip(max=100)
    new |= ~mask[np.arange(len(best)), action]  # it has become illegal
    action[new] = (rng.random(mask.shape) + mask).argmax(axis=1)[new]
    pushing = steps_left > 0
    steps_left -= pushing
    return np.where(pushing, action, best)


def train(args: Namespace) -> dict:
    envs, check_envs = Envs(args, args.num_envs), Envs(args, args.check_episodes)
    device = args.device.replace("auto", "cpu")
    shape = envs.obs.shape[1], envs.mask.shape[1], args.hidden_size
    online = Agent(*shape).to(device)
    target, best = copy.deepcopy(online), copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters(), args.learning_rate, fused=True)
    replay = ReplayBuffer(args.buffer_size, args.n_step, args.gamma)
    state = Namespace(steps=0, updates=0, epsilon=args.start_e, unit=args.reward_unit)
    state.checked_at, state.best, state.spread = 0, -math.inf, 0
    parts = {"online": online, "target": target, "policy": best, "replay": replay}
    parts[type(optimizer).__name__] = optimizer  # so that another is refused
    run = Run(args, state, parts, about={"shape": shape, "spaces": envs.spaces})

    rng = np.random.default_rng([args.seed, state.steps])
    envs.reset(seed=int(rng.integers(2**31)))
    push, total, losses = np.zeros((2, args.num_envs), int), args.total_timesteps, {}
    episode: list = []
    drop = (args.start_e - args.end_e) / max(args.exploration_fraction * total, 1)
    goal = math.inf if args.target_return is None else args.target_return
    with run.training(total):
        while state.best < goal and state.checked_at < total:
            run.tick()
            # Act, and remember. Epsilon waits for the first reward.
            greedy = online.act(envs.obs, envs.mask)
            step = envs.step(explore(greedy, envs.mask, state.epsilon, push, rng))
            step.strayed = step.action != greedy
            state.steps += args.num_envs
            if state.unit or state.updates == 0:
                state.epsilon = max(state.epsilon - drop * args.num_envs, args.end_e)
            for stored in steps_to_store(args, step, episode, rng):
                replay.add(stored)
            if state.steps <= args.learning_starts or replay.added == 0:
                continue

            # Learn. The first data scale inputs and rewards.
            if state.updates == 0:
                online.standardise_on(replay.sample(4096, rng, device).obs)
                target.load_state_dict(online.state_dict())
            state.unit = state.unit or replay.reward_size()
            progress = min(state.steps / total, 1)
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - 0.97 * progress)
            rounds = step.done.sum() if args.update_after == "episode" else 1
            for _ in range(rounds * args.updates):
                batch = replay.sample(args.batch_size, rng, device)
                batch.reward /= state.unit or 1
                losses = update(batch, online, target, optimizer, args.tau)
                state.updates += 1

            # Check. DQN can unlearn, so pass over a clearly worse policy.
            gap = args.check_every / (4 if state.steps < 2 * args.check_every else 1)
            if state.steps // gap > state.checked_at // gap or progress == 1:
                returns, _ = play(target.act, check_envs, int(rng.integers(2**31)))
                noise = min(returns.std(), state.spread) / len(returns) ** 0.5
                if returns.mean() >= state.best - 3 * noise:
                    best.load_state_dict(target.state_dict())
                    state.best, state.spread = returns.mean(), returns.std()
                state.checked_at = state.steps
                run.log(dict(greedy_return=returns, **envs.recent, **losses, epsilon=state.epsilon))

    totals = {"steps": state.steps, "updates": state.updates, **run.clock()}
    return {"best_check_return": state.best, "reward_unit": state.unit or 1, **totals}


def make_env(args: Namespace, **extra: Any) -> gym.Env:
    env = gym.make(args.env_id, args.max_episode_steps, **args.env_kwargs | extra)
    return env  # wrap it to change what the agent sees or earns


def steps_to_store(args: Namespace, step: Namespace, episode: list, rng: Any) -> list:
    if args.shape_reward:  # position and angle cost from half their limit
        reach = np.abs(step.next_obs[:, [0, 2]]) / [2.4, math.radians(12)]
        cost = 2 * np.maximum(reach - 0.5, 0).sum(axis=1)
        step.reward = np.where(step.terminated, -3.0, 1 - cost)
    episode.append(step)
    if args.selective_replay and not step.done[0]:
        return []
    for i, each in enumerate(episode[:-3]):  # keep the end, costs and a sample
        costly = min(each.reward, episode[i + 1].reward) < 1
        each.keep = costly or rng.random() < len(episode) ** -0.5
    return [episode.pop(0) for _ in episode[:]]


def play(act: Callable, envs: "Envs", seed: int) -> np.ndarray:
    envs.reset(seed)
    while len(envs.first) < len(envs.obs):
        envs.step(act(envs.obs, envs.mask))
    return np.transpose([*envs.first.values()])


def evaluate(args: Namespace) -> dict:
    envs, (agent, spaces) = Envs(args, args.eval_episodes), load_agent(args.folder)
    if (envs.spaces, envs.obs.shape[1]) != (spaces, len(agent.mean)):
        raise UsageError("this policy is for other spaces")
    seed = 2**31 + args.seed * args.eval_episodes  # unseen in training
    returns, completed = play(agent.act, envs, seed)
    chance, _ = play(lambda _, mask: (np.random.rand(*mask.shape) + mask).argmax(1), envs, seed)
    scores = {"eval_return": returns.mean(), "random_return": chance.mean()}
    return scores | {"eval_completed": completed.mean(), "eval_episodes": len(returns)}


# ==== Nothing below this line needs reading to change what is above it ====

SCRIPT, PACKAGES = "dqn_cartpole", ["torch", "numpy", "gymnasium"]
OWN_FILES, CURVES, SAVE_EVERY = ["policy.gif"], ["return", "loss", "q_values"], 30
SMOKE = {"total_timesteps": 1024, "learning_starts": 256, "check_episodes": 10}
MAY_CHANGE = ["total_timesteps", "target_return", "check_episodes", "eval_episodes"]
THIS_CALL = ["folder", "run_dir", "resume", "evaluate", "device", "render", "capture_video"]


class Keywords(argparse.Action):
    def __call__(self, parser: Any, args: Any, words: Any, flag: Any = None) -> None:
        for word in words:
            key, equals, x = word.partition("=")
            with suppress(ValueError):  # or else it is text
                x = json.loads({"True": "true", "False": "false", "None": "null"}.get(x, x))
            try:
                args.env_kwargs = args.env_kwargs | ({key: x} if equals else json.loads(word))
            except (ValueError, TypeError):
                parser.error(f"{word} is not KEY=VALUE")


def complete(args: Namespace) -> Namespace:
    sys.path.append("")  # the current folder
    spec = Envs(args, 1).envs[0].spec or gym.envs.registration.EnvSpec("Own")
    is_cartpole = spec.entry_point == gym.spec("CartPole-v1").entry_point
    if (args.shape_reward and not is_cartpole) or (args.selective_replay and args.num_envs > 1):
        raise UsageError("--shape-reward needs CartPole; --selective-replay, --num-envs 1")
    if args.total_timesteps <= args.learning_starts or args.start_e < args.end_e:
        raise UsageError("need --total-timesteps > --learning-starts, --start-e >= --end-e")
    if not spec.max_episode_steps:  # a check might never end
        args.max_episode_steps = 200 if args.smoke else 10_000
    if args.target_return is None and is_cartpole and not spec.additional_wrappers:
        args.target_return = spec.max_episode_steps
    args.check_episodes = args.check_episodes or (10 if args.target_return is None else 50)
    return args


def layout(space: Any, name: Any = "") -> Any:  # in plain values, for policy.pt
    if isinstance(space, gym.spaces.Dict):
        return {key: layout(part, key) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple | gym.spaces.MultiDiscrete):
        return {i: layout(space[i], i) for i in range(len(space))}
    if space.shape is None:
        raise UsageError(f"observation {name} is no array: drop it in make_env")
    return (int(space.start), int(space.start + space.n)) if hasattr(space, "start") else None


def flatten(obs: Any, parts: Any) -> np.ndarray:
    if isinstance(parts, dict):
        return np.concatenate([flatten(obs[key], parts[key]) for key in parts])
    return np.ravel(obs) if parts is None else np.arange(*parts) == obs


def observe(views: list, spaces: dict) -> tuple:
    rows = np.array([flatten(view[0], spaces["obs"]) for view in views])
    masks = np.ones((len(views), np.ptp(spaces["action"])), bool)
    for i, (obs, *_, info) in enumerate(views):
        masks[i] = (obs | info if isinstance(obs, dict) else info).get("action_mask", True)
    masks[~masks.any(axis=1)] = True  # none may be legal at an end
    return rows if rows.itemsize == 1 else rows.astype(np.float32), masks


class Envs:
    def __init__(self, args: Namespace, count: int, **extra: Any) -> None:
        try:
            self.envs: list = [make_env(args, **extra) for _ in range(count)]
        except (gym.error.Error, KeyError, TypeError, ValueError) as error:
            raise UsageError(f"cannot make {args.env_id}: {error!r}") from error
        sees, does = self.envs[0].observation_space, self.envs[0].action_space
        if not isinstance(does, gym.spaces.Discrete):
            raise UsageError("DQN needs discrete actions")
        self.spaces = {"obs": None if sees.shape else layout(sees), "action": layout(does)}
        self.recent: dict = {x: deque(maxlen=100) for x in ("episodic_return", "completed")}
        self.reset(args.seed)

    def reset(self, seed: int) -> None:
        views = [env.reset(seed=seed + i) for i, env in enumerate(self.envs)]
        self.obs, self.mask = observe(views, self.spaces)
        self.returns = np.zeros(len(views))
        self.first: dict = {}  # the first episode of each

    def step(self, action: np.ndarray) -> Namespace:
        chosen = (action + self.spaces["action"][0]).tolist()
        views = [env.step(x) for env, x in zip(self.envs, chosen, strict=True)]
        reward, ended, cut = np.array([view[1:4] for view in views], float).T
        step = Namespace(obs=self.obs, action=action, reward=reward, keep=True)
        step.terminated, step.done = ended > 0, ended + cut > 0
        step.next_obs, step.next_mask = observe(views, self.spaces)
        if not math.isfinite(step.next_obs.sum() + reward.sum()):
            raise UsageError("the environment gave NaN or inf")
        self.obs, self.mask = step.next_obs.copy(), step.next_mask.copy()
        self.returns += reward
        for i in np.flatnonzero(step.done):
            self.first.setdefault(i, (self.returns[i], 1 - ended[i]))
            self.recent["episodic_return"].append(self.returns[i])
            self.recent["completed"].append(1 - ended[i])
            self.obs[[i]], self.mask[[i]] = observe([self.envs[i].reset()], self.spaces)
            self.returns[i] = 0
        return step


def load_agent(run_dir: str | Path) -> tuple[Agent, dict]:
    agent = Agent(*load_file(path := Path(run_dir, "policy.pt"))["shape"])
    return agent, restore({"policy": agent}, path)["spaces"]


def load_policy(run_dir: str | Path) -> Callable:
    agent, spaces = load_agent(run_dir)

    def policy(obs: Any, mask: Any = None) -> int:
        info = {} if mask is None else {"action_mask": mask}
        return agent.act(*observe([(obs, info)], spaces)).item() + spaces["action"][0]

    return policy


def film(args: Namespace) -> None:
    envs, (agent, _) = Envs(args, 1, render_mode="rgb_array"), load_agent(args.folder)
    frames: list = []
    while not envs.first and len(frames) < 1000:
        frames.append(Image.fromarray(envs.envs[0].render()))
        envs.step(agent.act(envs.obs, envs.mask))
    path, pause = args.folder / "policy.gif", 1000 / envs.envs[0].metadata.get("render_fps", 50)
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=max(pause, 20), loop=0)


# ---- The run folder: the same text in every trainer, from here to main ----

FORMAT_VERSION, SOURCE = 2, Path(__file__).read_bytes()
FILES = "checkpoint.pt config.json policy.pt results.json script.py metrics.csv curves.png"
CLOCKS = {"train_seconds": time.perf_counter, "cpu_seconds": time.process_time}
FOLDERS = r'"(\w:)?(/|\\\\)([^"]*(/|\\\\))?'  # of an absolute path, in JSON text


class UsageError(ValueError):
    """A bad flag, file or folder: one line, and exit status 2."""


def number(kind: type, low: float = -1e18, high: float = 1e18) -> Callable:
    def number(text: str) -> Any:  # an int may be typed as 1e6
        if low <= float(text) <= high and kind(float(text)) == float(text):
            return kind(float(text))
        raise argparse.ArgumentTypeError(f"{text} is no {kind.__name__} from {low} to {high}")

    return number


def parse_run(parser: Any, argv: list[str] | None, task: Callable) -> Namespace:
    styles = argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter
    parser.formatter_class, parser.usage = type("Help", styles, {}), argparse.SUPPRESS
    flag = parser.add_argument
    flag("--seed", type=number(int, 0, 2**31), default=1, help="of every random draw")
    flag("--smoke", action="store_true", help="a few steps of every stage")
    flag("--run-dir", type=Path, help="in place of runs/ENV__SCRIPT__SEED__TIME")
    flag("--resume", type=Path, metavar="DIR", help="go on with this run")
    flag("--evaluate", type=Path, metavar="DIR", help="score this run's policy")
    flag("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto")
    flag("--tensorboard", action="store_true", help="also log to TensorBoard")
    typed = parser.parse_args(argv)
    if typed.resume and (typed.evaluate or typed.run_dir):
        parser.error("--resume takes neither --evaluate nor --run-dir")
    saved: dict = SMOKE if typed.smoke else {}
    if folder := typed.resume or typed.evaluate:
        whole = typed.resume or (folder / "checkpoint.pt").exists()
        saved = load_file(folder / ("checkpoint.pt" if whole else "policy.pt"))["settings"]
    parser.set_defaults(**saved)  # typed flags win
    args = parser.parse_args(argv)
    wanted = json.loads(json.dumps(vars(args), default=str))
    for key in saved.keys() - {*MAY_CHANGE, "tensorboard"}:
        if args.resume and wanted[key] != saved[key]:
            parser.error(f"a resume cannot change --{key.replace('_', '-')} {saved[key]}")
    if ":" in wanted.get("env_id", "") and args.env_id != typed.env_id:
        parser.error(f"this run imports code: add --env-id {args.env_id!r} to allow it")
    if args.device != "auto" and not torch.get_device_module(args.device).is_available():
        parser.error(f"there is no --device {args.device} here")
    name = f"{task(args)}__{SCRIPT}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    args.folder = folder or args.run_dir or Path("runs", re.sub(r"[^\w-]", "-", name))
    return args


def save_file(path: Path, content: dict) -> None:
    content = {"script": SCRIPT, "format_version": FORMAT_VERSION, **content}
    draft = Path(f"{path}.partial")  # so that a crash leaves the old file whole
    try:
        with draft.open("wb") as file:
            if path.suffix == ".json":
                file.write(json.dumps(content, indent=2).encode())
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        draft.unlink(missing_ok=True)
        raise OSError(f"cannot write {path}: is the disk full?") from error
    draft.replace(path)


def load_file(path: Path) -> dict:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        script, age = content["script"], FORMAT_VERSION - content["format_version"]
    except Exception as error:
        raise UsageError(f"{path} is missing or damaged") from error
    if script != SCRIPT or age:
        mend = "give its folder to upgrade-run (tools/upgrade_run.py)" if age > 0 else "use that"
        raise UsageError(f"{path} is from another {script}.py: {mend}")
    return content


def snapshot(parts: dict) -> dict:
    probes = {name: x.probe().tolist() for name, x in parts.items() if hasattr(x, "probe")}
    return {"parts": {name: x.state_dict() for name, x in parts.items()}, "probes": probes}


def restore(parts: dict, path: Path) -> dict:
    saved = load_file(path)
    try:
        for name, part in parts.items():
            part.load_state_dict(saved["parts"][name])
        for name, outputs in saved["probes"].items():
            np.testing.assert_allclose(parts[name].probe().tolist(), outputs, 1e-3, 1e-3)
    except (AssertionError, KeyError, RuntimeError, ValueError) as error:
        cause = f"{path} has another network, features or optimiser"
        raise UsageError(f"{cause}: open it with {path.with_name('script.py')}") from error
    return saved


class Run:
    """Keeps `state`, of plain values, and `parts`, each with a state_dict."""

    def __init__(self, args: Namespace, state: Namespace, parts: dict, about: dict) -> None:
        self.args, self.state, self.parts, self.about = args, state, parts, about
        self.folder, self.saved_at = args.folder, -math.inf
        saved: dict = {"rows": [], "clock": dict.fromkeys(CLOCKS, 0)}
        if args.resume:
            saved = restore(parts, self.folder / "checkpoint.pt")
            vars(state).update(saved["state"])
        elif held := {*FILES.split(), *OWN_FILES} & set(os.listdir(self.folder)):
            raise UsageError(f"{self.folder} holds a {min(held)}: pick another --run-dir")
        self.rows = saved["rows"]
        self.began = {name: now() - saved["clock"][name] for name, now in CLOCKS.items()}

    @contextmanager
    def training(self, total: int) -> Iterator[None]:
        if self.args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(self.folder, purge_step=self.state.steps + 1)
        try:
            with tqdm(total=total, initial=self.state.steps, unit_scale=True) as self.bar:
                yield
            if not (self.folder / "results.json").exists():  # or else no step was taken
                self.save()
        except BaseException:  # an error, or a signal
            self.save()
            words = [sys.executable, __file__, "--resume", str(self.folder)]
            words += ["--env-id", self.args.env_id] if "env_id" in self.args else []
            print("Saved. To go on:", shlex.join(x.replace(os.sep, "/") for x in words))
            raise

    def tick(self) -> None:
        self.bar.update(min(self.state.steps, self.bar.total) - self.bar.n)
        if time.monotonic() - self.saved_at > SAVE_EVERY:
            self.save()

    def clock(self) -> dict[str, float]:
        return {name: now() - self.began[name] for name, now in CLOCKS.items()}

    def log(self, figures: dict) -> None:
        plain = {key: x.tolist() if torch.is_tensor(x) else x for key, x in figures.items()}
        row = {key: float(np.mean(x)) for key, x in plain.items() if np.size(x)}
        row["SPS"] = self.state.steps / self.clock()["train_seconds"]
        self.rows.append({"step": self.state.steps, **row, **self.clock()})
        self.bar.set_postfix(dict([*row.items()][:1]), refresh=False)
        for key in row if self.args.tensorboard else []:
            group = "losses" if "loss" in key or "q_values" in key else "charts"
            self.board.add_scalar(f"{group}/{key}", row[key], self.state.steps)
            self.board.flush()
        if len(self.rows) % (1 + len(self.rows) // 50) == 0:  # more rarely as it grows
            self.write_metrics()

    def save(self) -> None:
        networks = nn.ModuleList(x for x in self.parts.values() if isinstance(x, nn.Module))
        if not all(x.isfinite().all() for x in networks.parameters()):
            raise SystemExit("error: the weights are not finite: lower --learning-rate")
        kept = {key: x for key, x in vars(self.args).items() if key not in THIS_CALL}
        text = json.dumps(kept, default=str, ensure_ascii=False)
        settings, versions = {"settings": json.loads(text)}, {x: version(x) for x in PACKAGES}
        state = {key: np.asarray(x).tolist() for key, x in vars(self.state).items()}
        progress = {"state": state, "rows": self.rows, "clock": self.clock()}
        save_file(self.folder / "checkpoint.pt", settings | progress | snapshot(self.parts))
        save_file(self.folder / "config.json", settings | {"versions": versions})
        if not (self.folder / "script.py").exists():
            (self.folder / "script.py").write_bytes(SOURCE)
        if self.rows:
            about = {"settings": json.loads(re.sub(FOLDERS, '"', text)), **self.about}
            save_file(self.folder / "policy.pt", about | snapshot({"policy": self.parts["policy"]}))
            (self.folder / "results.json").unlink(missing_ok=True)  # of an older policy
            self.draw_curves(self.write_metrics())
        self.saved_at = time.monotonic()

    def write_metrics(self) -> list[str]:
        keys = [*{key: None for row in self.rows for key in row}]
        keys.sort(key=lambda key: key in ("SPS", *CLOCKS))
        try:
            with open(self.folder / "metrics.csv", "w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([keys, *(map(row.get, keys) for row in self.rows)])
        except OSError:  # as when Excel has it open
            self.bar.set_description("metrics.csv could not be written")
        return keys

    def draw_curves(self, keys: list[str]) -> None:
        figure = Figure(figsize=(4 * len(CURVES), 3.6), layout="tight")
        for word, axes in figure.subplot_mosaic([[*CURVES]]).items():
            axes.set(title=word, xlabel="1000 steps")
            for key in (key for key in keys if word in key):
                points = [(row["step"] / 1000, row[key]) for row in self.rows if key in row]
                axes.plot(*np.transpose(points), ".-", label=key.replace("$", r"\$"))
                axes.legend(handles=axes.lines[:8])
        with suppress(OSError):
            figure.savefig(self.folder / "curves.png")


class Console(utils.ObjectWrapper):
    """An output whose pipe may close, and take no run with it."""

    def write(self, text: str) -> None:
        code = self.encoding or "utf-8"
        try:
            print(text.encode(code, "replace").decode(code), end="", file=self._wrapped, flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())


def stop(signum: int, frame: object) -> None:
    if not isinstance(sys.exception(), SystemExit):  # or it is saving already
        sys.exit(128 + signum)


@contextmanager
def plain_exits() -> Iterator[None]:
    out, err = Console(sys.stdout), Console(sys.stderr)
    with ExitStack() as stack, redirect_stdout(out), redirect_stderr(err):
        for each in signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", 0):
            with suppress(ValueError):  # in a thread, or on Windows
                if each == signal.SIGINT or signal.getsignal(each) != signal.SIG_IGN:  # nohup
                    stack.callback(signal.signal, each, signal.signal(each, stop))
        try:
            yield
        except (UsageError, OSError, MemoryError, ImportError) as error:
            busy = isinstance(error, Timeout) and "another process is using this folder"
            print("error:", busy or error, file=sys.stderr)
            raise SystemExit(2) from None


@plain_exits()
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    torch.set_num_threads(1)  # small matrices want one
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(args.seed)
    with ExitStack() if args.evaluate else FileLock(args.folder / ".lock", timeout=0):
        totals = {} if args.evaluate else train(args)
        results = evaluate(args) | totals
        if totals and not (args.folder / "results.json").exists():
            save_file(args.folder / "results.json", results)
    for name, value in results.items():
        print(f"{name:<20}{value:>12,.6g}")
    print(f"Run folder: {args.folder}")
    if args.capture_video:
        film(args)
    if args.render:
        play(load_agent(args.folder)[0].act, Envs(args, 1, render_mode="human"), args.seed)


if __name__ == "__main__":
    main()
