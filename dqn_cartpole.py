# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.10", "gymnasium[classic-control]", "matplotlib", "filelock", "tqdm"]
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
import io
import json
import linecache
import math
import os
import random
import re
import shlex
import shutil
import signal
import sys
import threading
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import gymnasium as gym
import numpy as np
import torch
from filelock import FileLock, Timeout
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm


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
    device = args.device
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

FORMAT_VERSION = 2
RUN_FILES = ["checkpoint.pt", "policy.pt", "config.json", "results.json", "script.py"]
RUN_FILES += ["metrics.csv", "curves.png"]
CLOCKS = {"train_seconds": time.perf_counter, "cpu_seconds": time.process_time}
FOLDERS = r'"(\w:)?(/|\\\\)([^"]*(/|\\\\))?'  # the folders of an absolute path, in JSON text
NO_MEMORY = "can't allocate|out of memory|too big|size calculation"  # as torch and NumPy put it
STOP_SECONDS = 2  # how long a stop waits for the step to end
SIGNAL_STATUS = 128  # plus the signal's number, as shells report it
IN_NOTEBOOK = "__file__" not in globals()  # the text was pasted into a cell
SOURCE = "".join(linecache.getlines(parse_args.__code__.co_filename)).encode()

Saved = dict[str, Any]  # plain values and tensors, as a file holds them
Parts = Mapping[str, Any]  # by name, things with a state_dict and a load_state_dict


class UsageError(ValueError):
    """A bad flag, file or folder. It ends the run with one line, and exit status 2."""


class HelpFormatter(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    """Shows each default, and keeps the docstring's lines."""


def number(kind: type, low: float = -1e18, high: float = 1e18) -> Callable[[str], float]:
    """An argparse type for an int or a float within bounds. An int may be typed as 1e6."""

    def number(text: str) -> float:
        """Argparse quotes this function's name if the text is no number at all."""
        value = float(text)
        if low <= value <= high and kind(value) == value:
            return kind(value)
        raise argparse.ArgumentTypeError(f"{text} is no {kind.__name__} from {low} to {high}")

    return number


def parse_run(
    parser: argparse.ArgumentParser, argv: list[str] | None, task: Callable[[Namespace], str]
) -> Namespace:
    """Add the flags of a run, and parse. `task` names a new run's folder, `args.folder`."""
    parser.formatter_class = HelpFormatter
    parser.usage = argparse.SUPPRESS
    flag = parser.add_argument_group("the run").add_argument
    flag("--seed", type=number(int, 0, 2**31), default=1, help="seeds every random draw")
    flag("--smoke", action="store_true", help="run a few steps of every stage")
    flag("--run-dir", type=Path, help="a folder to use in place of runs/ENV__SCRIPT__SEED__TIME")
    flag("--resume", type=Path, metavar="DIR", help="go on training this run")
    flag("--evaluate", type=Path, metavar="DIR", help="score this run's policy")
    devices = ["auto", "cpu", "cuda", "mps"]
    flag("--device", choices=devices, default="auto", help="auto picks the CPU, even beside a GPU")
    flag("--tensorboard", action="store_true", help="also log to TensorBoard")
    typed = parser.parse_args(argv)
    if typed.resume and (typed.evaluate or typed.run_dir):
        raise UsageError("--resume takes neither --evaluate nor --run-dir")

    # Parse again, so that typed flags win over saved settings and over the smoke run's.
    folder = typed.resume or typed.evaluate
    defaults: Saved = SMOKE if typed.smoke else {}
    if folder:
        defaults = saved_settings(typed, folder)
    parser.set_defaults(**defaults)
    args = parser.parse_args(argv)

    wanted = settings_of(args)
    for key, saved in defaults.items():
        if args.resume and key not in MAY_CHANGE and key != "tensorboard" and wanted[key] != saved:
            raise UsageError(f"a resume cannot change --{key.replace('_', '-')} {saved}")
    if ":" in wanted.get("env_id", "") and args.env_id != typed.env_id:
        raise UsageError(f"this run imports code: add --env-id {args.env_id!r} to allow it")
    if args.device == "auto":
        args.device = "cpu"  # networks this small gain little from a GPU
    if not torch.get_device_module(args.device).is_available():
        raise UsageError(f"there is no --device {args.device} here")
    name = f"{task(args)}__{SCRIPT}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    args.folder = folder or args.run_dir or Path("runs", re.sub(r"[^\w-]", "-", name))
    return args


def settings_of(args: Namespace) -> Saved:
    """The flags that a run keeps, as JSON holds them."""
    kept = {key: value for key, value in vars(args).items() if key not in THIS_CALL}
    return json.loads(json.dumps(kept, default=str))


def without_folders(settings: Saved) -> Saved:
    """Settings that can be shared: an absolute path keeps only its last name."""
    return json.loads(re.sub(FOLDERS, '"', json.dumps(settings, ensure_ascii=False)))


def saved_settings(typed: Namespace, folder: Path) -> Saved:
    """A run's flags. It may be someone else's, so nothing in it may say where to write."""
    for name in [*OWN_FILES, ".lock"]:  # the other files are replaced, never written through
        for path in [folder / name, *folder.glob(f"{name}/*")]:
            if path.is_symlink():
                raise UsageError(f"{path} is a link, which may lead out of the run: remove it")
    if typed.resume:
        saved = load_file(folder / "checkpoint.pt")
    else:  # a policy may have been shared alone
        saved = load_if_whole(folder / "config.json") or load_file(folder / "policy.pt")
    return {key: value for key, value in saved["settings"].items() if key not in THIS_CALL}


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the path's place once it is whole, so that a crash spoils nothing."""
    draft = Path(f"{path}.partial")
    draft.unlink(missing_ok=True)
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save raises the second
        draft.unlink(missing_ok=True)
        raise OSError(f"cannot write {path}: is the disk full?") from error


def save_file(path: Path, content: Saved) -> None:
    """Write a .json or .pt file, marked with the script and the format."""
    content = {"script": SCRIPT, "format_version": FORMAT_VERSION, **content}
    with replacing(path) as file:
        if path.suffix == ".json":
            file.write(json.dumps(content, indent=2).encode())
        else:
            torch.save(content, file)


def load_file(path: Path) -> Saved:
    """Read what `save_file` wrote, without running any code from it."""
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
        script = content["script"]
        age = FORMAT_VERSION - content["format_version"]
    except Exception as error:  # a damaged file can raise almost anything
        raise UsageError(f"{path} is missing or damaged") from error
    if script != SCRIPT or age < 0:
        raise UsageError(f"{path} is from another {script}.py: use that")
    if age > 0:
        raise UsageError(f"{path} is old: give its folder to upgrade-run (tools/upgrade_run.py)")
    return content


def load_if_whole(path: Path) -> Saved:
    """The file's content, or nothing if `load_file` would refuse it."""
    with suppress(UsageError):
        return load_file(path)
    return {}


def snapshot(parts: Parts) -> Saved:
    """The parts' states, and each network's outputs for fixed inputs, which reveal an edit."""
    probes = {}
    with torch.random.fork_rng(devices=[]):  # a save must not change the run's random draws
        for name, part in parts.items():
            if hasattr(part, "probe"):
                outputs = part.probe().tolist()
                if outputs == part.probe().tolist():  # a noisy network cannot be recognised
                    probes[name] = outputs
    return {"parts": {name: part.state_dict() for name, part in parts.items()}, "probes": probes}


def restore(parts: Parts, path: Path) -> Saved:
    """Load a snapshot into the parts, unless they compute something else. Returns the file."""
    saved = load_file(path)
    try:
        for name, part in parts.items():
            part.load_state_dict(saved["parts"][name])
        for name, outputs in saved["probes"].items():
            np.testing.assert_allclose(parts[name].probe().tolist(), outputs, rtol=1e-3, atol=1e-3)
    except (AssertionError, KeyError, RuntimeError, ValueError) as error:
        cause = f"{path} has another network, features or optimiser"
        raise UsageError(f"{cause}: open it with {path.with_name('script.py')}") from error
    return saved


class Run:
    """A run's folder: its checkpoints, log and curves. For a resume, it restores what it keeps.

    It keeps `state`, whose fields are plain values, and `parts`. The part named "policy" also
    goes into policy.pt, with whatever `about` says of how to build it again.
    """

    def __init__(self, args: Namespace, state: object, parts: Parts, about: Saved) -> None:
        self.args = args
        self.state: Any = state
        self.parts = parts
        self.about = about
        self.folder: Path = args.folder
        self.saved_at = -math.inf
        self.stop_signal = 0  # the first that asked for a stop
        self.stop_timer = threading.Timer(STOP_SECONDS, self.break_in)
        self.stop_is_overdue = False
        self.stopped_between_steps = False

        saved: Saved = {"rows": [], "clock": dict.fromkeys(CLOCKS, 0)}
        if args.resume:
            saved = restore(parts, self.folder / "checkpoint.pt")
            vars(state).update(saved["state"])
        else:
            for name in os.listdir(self.folder):
                if name in RUN_FILES or name in OWN_FILES:
                    raise UsageError(f"{self.folder} holds a {name}: pick another --run-dir")
        self.rows: list[dict[str, float]] = saved["rows"]
        self.began = {name: now() - saved["clock"][name] for name, now in CLOCKS.items()}

    @contextmanager
    def training(self, total: int, save_mid_step: bool = True) -> Iterator[None]:
        """Show progress towards `total` steps, and save however the training ends."""
        if self.args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(self.folder, purge_step=self.state.steps + 1)
        self.bar = progress_bar(total=total, initial=self.state.steps, unit_scale=True)
        try:
            with self.bar, handling_stops(self.ask_to_stop):
                yield
                self.stop_if_asked()
            is_finished = (self.folder / "results.json").exists()  # so no step was taken
            if not (is_finished and load_if_whole(self.folder / "policy.pt")):
                self.save()
        except BaseException:  # an error, or a stop
            self.stop_timer.cancel()
            if save_mid_step or self.stopped_between_steps:
                self.save()
            say("Saved. To go on:", resume_command(self.args))
            raise

    def tick(self) -> None:
        """Call this between steps: it is where a run stops, and saves every so often."""
        self.stop_if_asked()
        self.bar.update(min(self.state.steps, self.bar.total) - self.bar.n)
        if time.monotonic() - self.saved_at > SAVE_EVERY:
            self.save()

    def ask_to_stop(self, signum: int, frame: object) -> None:
        """Let the step end first. Launchers may pass one signal on twice, so two do not hurry."""
        if not self.stop_signal:
            self.stop_signal = signum
            self.stop_timer.start()
        elif self.stop_is_overdue:
            stop_now(signum, frame)

    def break_in(self) -> None:
        """The step is taking too long: send the signal again, to be obeyed at once."""
        self.stop_is_overdue = True
        if sys.platform == "win32":
            signal.raise_signal(self.stop_signal)
        else:
            os.kill(os.getpid(), self.stop_signal)

    def stop_if_asked(self) -> None:
        """Exit, if a signal has come during the step."""
        if self.stop_signal:
            self.stopped_between_steps = True
            sys.exit(SIGNAL_STATUS + self.stop_signal)

    def clock(self) -> dict[str, float]:
        """The seconds of training so far, over all resumes."""
        return {name: now() - self.began[name] for name, now in CLOCKS.items()}

    def log(self, figures: Saved) -> None:
        """Add a row to metrics.csv. An array or a tensor gives its mean."""
        row = {}
        for key, figure in figures.items():
            values = figure.tolist() if torch.is_tensor(figure) else figure
            if np.size(values):
                row[key] = float(np.mean(values))
        clock = self.clock()
        row["SPS"] = self.state.steps / clock["train_seconds"]
        self.rows.append({"step": self.state.steps, **row, **clock})
        headline = next(iter(row))
        self.bar.set_postfix({headline: row[headline]}, refresh=False)
        if self.args.tensorboard:  # under CleanRL's tags
            for key, value in row.items():
                group = "losses" if re.search("loss|q_values", key) else "charts"
                self.board.add_scalar(f"{group}/{key}", value, self.state.steps)
            self.board.flush()
        # The whole table is written each time, so wait until it has grown by a fiftieth.
        if len(self.rows) % (1 + len(self.rows) // 50) == 0:
            self.write_metrics()

    def save(self) -> None:
        """Write the checkpoint and then, once a row has been logged, the policy and the curves."""
        networks = [part for part in self.parts.values() if isinstance(part, nn.Module)]
        weights = nn.ModuleList(networks).parameters()
        if not all(weight.isfinite().all() for weight in weights):
            raise SystemExit("error: the weights are not finite: lower --learning-rate")
        settings = settings_of(self.args)
        state = {key: np.asarray(value).tolist() for key, value in vars(self.state).items()}
        progress = {"settings": settings, "state": state, "rows": self.rows, "clock": self.clock()}
        save_file(self.folder / "checkpoint.pt", progress | snapshot(self.parts))
        versions = {name: metadata.version(name) for name in PACKAGES}
        save_file(self.folder / "config.json", {"settings": settings, "versions": versions})
        if not (self.folder / "script.py").exists():
            with replacing(self.folder / "script.py") as file:
                file.write(SOURCE)
        if self.rows:
            (self.folder / "results.json").unlink(missing_ok=True)  # it scored an earlier policy
            about = {"settings": without_folders(settings), **self.about}
            save_file(self.folder / "policy.pt", about | snapshot({"policy": self.parts["policy"]}))
            self.draw_curves(self.write_metrics())
        self.saved_at = time.monotonic()

    def write_metrics(self) -> list[str]:
        """Write every row, since a later one may bring a new column. Returns the columns."""
        columns = list(dict.fromkeys(key for row in self.rows for key in row))
        columns.sort(key=lambda key: key == "SPS" or key in CLOCKS)  # timings go last
        text = io.StringIO()
        writer = csv.DictWriter(text, columns)
        writer.writeheader()
        writer.writerows(self.rows)
        try:
            with replacing(self.folder / "metrics.csv") as file:
                file.write(text.getvalue().encode())
        except OSError:  # as when Excel has it open
            self.bar.set_description("metrics.csv could not be written")
        return columns

    def draw_curves(self, columns: list[str]) -> None:
        """Draw a panel for each word in CURVES, with the columns that have it in their name."""
        figure = Figure(figsize=(4 * len(CURVES), 3.6), layout="tight")  # in inches
        for word, axes in figure.subplot_mosaic([[*CURVES]]).items():
            axes.set(title=word, xlabel="1000 steps")
            for key in columns:
                if word in key:  # a dollar sign would start a formula
                    points = [(row["step"] / 1000, row[key]) for row in self.rows if key in row]
                    axes.plot(*np.transpose(points), ".-", label=key.replace("$", r"\$"))
                    axes.legend(handles=axes.lines[:8])
        with suppress(OSError), replacing(self.folder / "curves.png") as file:
            figure.savefig(file, format="png")


def resume_command(args: Namespace) -> str:
    """What to paste into a shell, PowerShell or a notebook in order to go on."""
    flags = ["--resume", args.folder.as_posix()]
    if "env_id" in args:  # a run imports a module only if its name is typed
        flags += ["--env-id", args.env_id]
    if IN_NOTEBOOK:
        return f"main({flags})"
    command = shlex.join([sys.executable.replace(os.sep, "/"), Path(__file__).as_posix(), *flags])
    if sys.platform == "win32":  # PowerShell doubles an apostrophe, and runs quoted text after &
        return re.sub("^'", "& '", command.replace("'\"'\"'", "''"))
    return command


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of the folder, if its file system has locks."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / ".lock", timeout=0))
        except Timeout:
            raise UsageError(f"another process is using {folder}") from None
        except (OSError, NotImplementedError):
            pass  # some network drives have none
        yield


def say(*words: object, end: str = "\n", file: TextIO | None = None) -> None:
    """Print. If the reader has gone, as after `| head`, the run goes on in silence."""
    file = file or sys.stdout
    try:
        print(*words, end=end, file=file, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def progress_bar(*words: object, **options: object) -> tqdm:
    """A tqdm bar that prints through `say`."""
    output = Namespace(write=partial(say, end="", file=sys.stderr), encoding=sys.stderr.encoding)
    return tqdm(*words, file=output, ncols=shutil.get_terminal_size().columns - 1, **options)


def stop_now(signum: int, frame: object) -> None:
    """Exit from wherever the program is, unless it is already saving on its way out."""
    if not isinstance(sys.exception(), SystemExit):
        sys.exit(SIGNAL_STATUS + signum)


@contextmanager
def handling_stops(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Send Ctrl-C, SIGTERM and a closed terminal to this handler for a while."""
    with ExitStack() as stack:
        for name in "SIGINT", "SIGTERM", "SIGHUP":
            with suppress(AttributeError, ValueError):  # not on this system, or in a thread
                signum = getattr(signal, name)
                if name != "SIGHUP" or signal.getsignal(signum) != signal.SIG_IGN:  # heed nohup
                    earlier = signal.signal(signum, handler)
                    stack.callback(signal.signal, signum, earlier)
        yield


@contextmanager
def plain_exits() -> Iterator[None]:
    """End with one line for a user's mistake. A programmer's mistake keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a console may lack a letter of a path
    try:
        with handling_stops(stop_now):
            yield
    except Exception as error:
        cause = str(error).partition("\n")[0]
        if isinstance(error, MemoryError) or re.search(NO_MEMORY, cause):
            cause = f"a size does not fit in memory: {cause}"
        elif not isinstance(error, UsageError | OSError | ImportError):
            raise
        say("error:", cause, file=sys.stderr)
        raise SystemExit(2) from None


@plain_exits()
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    torch.set_num_threads(1)  # small matrices want one
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(args.seed)
    with ExitStack() if args.evaluate else locked(args.folder):
        totals = {} if args.evaluate else train(args)
        results = evaluate(args) | totals
        if totals and not (args.folder / "results.json").exists():
            save_file(args.folder / "results.json", results)
    for name, value in results.items():
        say(f"{name:<20}{value:>12,.6g}")
    say(f"Run folder: {args.folder}")
    if args.capture_video:
        film(args)
    if args.render:
        play(load_agent(args.folder)[0].act, Envs(args, 1, render_mode="human"), args.seed)


if __name__ == "__main__":
    main([] if IN_NOTEBOOK else None)
