# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.5.1", "gymnasium[classic-control]", "matplotlib", "filelock", "tqdm"]
# ///
"""Double DQN with n-step returns, for any Gymnasium task with discrete actions.

    python dqn_cartpole.py                       # solves CartPole-v1 in seconds
    python dqn_cartpole.py --env-id Acrobot-v1
    python dqn_cartpole.py --evaluate runs/NAME --capture-video

Papers: DQN (Mnih et al. 2015), double targets (van Hasselt et al. 2016), returns that
stop at exploration (Watkins 1989), random actions that last (Dabney et al. 2021).
To change it, start at `QNetwork`, `td_target`, `update` or `make_env`.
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
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from filelock import FileLock, Timeout
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm
from tqdm.utils import ObjectWrapper


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    flag, count, share = parser.add_argument, number(int, 1), number(float, 0, 1)
    flag("--env-id", default="CartPole-v1", help="ID or module:ID")
    flag("--env-kwargs", action=Keywords, nargs="+", default={}, help="KEY=VALUE, or JSON")
    flag("--max-episode-steps", type=count, help="in place of the task's time limit")
    flag("--total-timesteps", type=count, default=160_000, help="over all environments")
    flag("--target-return", type=number(float), help="stop here; on CartPole, its limit")
    flag("--check-every", type=count, default=20_000, help="steps between greedy checks")
    flag("--check-episodes", type=count, help="in a check: 10, or 50 with a target")
    flag("--eval-episodes", type=count, default=100, help="behind the final score")
    flag("--render", action="store_true", help="show the result in a window")
    flag("--capture-video", action="store_true", help="write policy.gif")

    flag("--num-envs", type=count, default=32, help="environments stepped together")
    flag("--hidden-size", type=count, default=128, help="width of the hidden layers")
    flag("--learning-rate", type=number(float, 1e-12), default=0.002, help="at the start")
    flag("--buffer-size", type=count, default=100_000, help="transitions in replay")
    flag("--batch-size", type=count, default=256, help="transitions in an update")
    flag("--gamma", type=share, default=0.995, help="discount")
    flag("--n-step", type=count, default=8, help="rewards in a target")
    flag("--reward-unit", type=number(float, 1e-12), help="divides rewards; else measured")
    flag("--tau", type=share, default=0.2, help="how far the target network moves")
    flag("--start-e", type=share, default=1.0, help="first share of random actions")
    flag("--end-e", type=share, default=0.07, help="last share of random actions")
    flag("--exploration-fraction", type=share, default=0.2, help="of the budget, to end-e")
    flag("--learning-starts", type=number(int, 0), default=2000, help="after these steps")
    flag("--updates", type=count, default=1, help="in each round of learning")
    flag("--update-after", choices=["step", "episode"], default="step", help="a round")
    flag("--selective-replay", action="store_true", help="store part of each episode")
    flag("--shape-reward", action="store_true", help="CartPole: charge near a limit")
    return complete(parse_run(parser, argv, task=lambda args: args.env_id))


class QNetwork(nn.Module):
    """Observations (batch, obs_size) to the value of each action (batch, num_actions)."""

    def __init__(self, obs_size: int, num_actions: int, hidden_size: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(obs_size, hidden_size),
            nn.LayerNorm(hidden_size),
            nn.ReLU(),
            nn.Linear(hidden_size, hidden_size),
            nn.LayerNorm(hidden_size),
            nn.ReLU(),
        )
        self.head = nn.Linear(hidden_size, num_actions)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)  # no action has a head start to unlearn

    def forward(self, obs: Tensor) -> Tensor:
        return 10 * self.head(self.body(obs))  # so that Adam's small steps soon reach 100


class Agent(nn.Module):
    """Gives the network inputs of one spread, and picks the best legal action."""

    def __init__(self, obs_size: int, num_actions: int, hidden_size: int) -> None:
        super().__init__()
        self.network = QNetwork(obs_size, num_actions, hidden_size).eval()
        self.mean = nn.Buffer(torch.zeros(obs_size))
        self.std = nn.Buffer(torch.ones(obs_size))

    def forward(self, obs: Tensor) -> Tensor:
        return self.network((obs - self.mean) / self.std)

    def fit(self, obs: Tensor) -> None:
        mean, std = obs.mean(dim=0), obs.std(dim=0, correction=0)
        is_flag = ((obs == 0) | (obs == 1)).all(dim=0)  # scaled, a rare one would be huge
        self.mean.copy_(torch.where(is_flag, 0, mean))
        self.std.copy_(torch.where(is_flag | (std <= 1e-6 * mean.abs()), 1, std))

    @torch.no_grad()
    def act(self, obs: np.ndarray, mask: np.ndarray) -> np.ndarray:
        values = self(torch.from_numpy(obs).to(self.mean)).cpu().numpy()
        return np.where(mask, values, -np.inf).argmax(axis=1)

    def probe(self) -> Tensor:
        """Values of fixed inputs. They tell an edited network from a stored run's."""
        noise = torch.arange(8 * len(self.mean)).sin().view(8, -1).to(self.mean)
        return self(self.mean + self.std * noise)


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor  # the discounted sum of up to n rewards
    next_obs: Tensor  # the observation after the last of them
    next_mask: Tensor  # the actions that are legal there
    discount: Tensor  # on its value: 0 after a termination, but not after a time limit


@torch.no_grad()
def td_target(batch: Batch, online: Agent, target: Agent) -> Tensor:
    """Double DQN: the online network picks a legal action, and the target values it."""
    legal_values = torch.where(batch.next_mask, online(batch.next_obs), -math.inf)
    best = legal_values.argmax(dim=1, keepdim=True)
    return batch.reward + batch.discount * target(batch.next_obs).gather(1, best).squeeze(1)


def update(batch: Batch, online: Agent, target: Agent, optimizer: Any, tau: float) -> dict:
    online.train()  # only here, in case you add BatchNorm or Dropout
    q = online(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
    online.eval()
    loss = nn.functional.mse_loss(q, td_target(batch, online, target))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    for follower, leader in zip(target.parameters(), online.parameters(), strict=True):
        follower.data.lerp_(leader.data, tau)
    for statistic, latest in zip(target.buffers(), online.buffers(), strict=True):
        statistic.copy_(latest)
    return {"td_loss": loss.detach(), "q_values": q.detach().mean()}


class ReplayBuffer:
    """A ring of n-step transitions. A step goes in once the n - 1 after it are known."""

    def __init__(self, size: int, n_step: int, gamma: float) -> None:
        self.size, self.gamma, self.added = size, gamma, 0
        self.window: deque[Namespace] = deque(maxlen=n_step)
        self.columns: list[np.ndarray] = []

    def add(self, step: Namespace) -> None:
        self.window.append(step)
        first = self.window[0]
        if len(self.window) != self.window.maxlen or not first.keep:
            return
        # Fold the window from its end. Forget what came after an episode's end, and all
        # from a random action on: it says nothing of what the greedy policy would earn.
        reward, discount, cut = np.zeros(1), np.ones(1), False
        next_obs, mask = step.next_obs, step.next_mask
        for later in reversed(self.window):
            last, cut = later.done | cut, later.strayed
            reward = later.reward + self.gamma * np.where(last, 0, reward)
            discount = self.gamma * np.where(last, ~later.terminated, discount)
            next_obs = np.where(last[:, None], later.next_obs, next_obs)
            mask = np.where(last[:, None], later.next_mask, mask)
        self.store(
            [first.obs, first.action, np.float32(reward), next_obs, mask, np.float32(discount)]
        )

    def store(self, fields: list) -> None:
        for i, field in enumerate(map(np.asarray, fields)):
            if i == len(self.columns):
                self.columns.append(np.zeros((self.size, *field.shape[1:]), field.dtype))
            self.columns[i][(self.added + np.arange(len(field))) % self.size] = field
        self.added += len(fields[0]) if fields else 0

    def sample(self, count: int, rng: np.random.Generator, device: str) -> Batch:
        rows = rng.integers(min(self.added, self.size), size=count)
        batch = Batch(*(torch.from_numpy(x[rows]).to(device) for x in self.columns))
        return batch._replace(obs=batch.obs.float(), next_obs=batch.next_obs.float())

    def reward_size(self) -> float | None:
        sizes = np.abs(self.columns[Batch._fields.index("reward")])
        return float(np.median(sizes[sizes > 0])) if sizes.any() else None

    def state_dict(self) -> list[Tensor]:
        oldest_first = np.arange(max(self.added - self.size, 0), self.added) % self.size
        return [torch.from_numpy(x[oldest_first]) for x in self.columns]

    load_state_dict = store


class Explorer:
    """Epsilon-greedy, with random actions that last: a long push finds more than jitter."""

    def __init__(self, num_envs: int, rng: np.random.Generator) -> None:
        self.action, self.steps_left = np.zeros((2, num_envs), int)
        self.rng = rng

    def __call__(self, best: np.ndarray, mask: np.ndarray, epsilon: float) -> np.ndarray:
        chance = epsilon / (epsilon + (1 - epsilon) * 3.8)  # their mean length in steps
        new = (self.steps_left == 0) & (self.rng.random(len(best)) < chance)
        self.steps_left[new] = self.rng.zipf(2, new.sum()).clip(max=100)
        new |= ~mask[np.arange(len(best)), self.action]  # it has become illegal
        self.action[new] = (self.rng.random(mask.shape) + mask).argmax(axis=1)[new]
        explore = self.steps_left > 0
        self.steps_left -= explore
        return np.where(explore, self.action, best)


def train(args: Namespace) -> dict[str, Any]:
    envs, check_envs = Envs(args, args.num_envs), Envs(args, args.check_episodes)
    device = args.device.replace("auto", "cpu")  # the fastest for so small a network
    shape = envs.obs.shape[1], envs.mask.shape[1], args.hidden_size
    online = Agent(*shape).to(device)
    target, best = copy.deepcopy(online), copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters(), args.learning_rate, fused=True)
    replay = ReplayBuffer(args.buffer_size, args.n_step, args.gamma)
    state = Namespace(steps=0, updates=0, epsilon=args.start_e, unit=args.reward_unit)
    state.checked_at, state.best_return, state.best_spread = 0, -math.inf, 0.0
    parts = {"online": online, "target": target, "policy": best, "replay": replay}
    parts[type(optimizer).__name__] = optimizer
    run = Run(args, state, parts, about={"shape": shape, "spaces": envs.spaces})

    rng = np.random.default_rng([args.seed, state.steps])
    explorer = Explorer(args.num_envs, rng)
    total, goal = (
        args.total_timesteps,
        math.inf if args.target_return is None else args.target_return,
    )
    epsilon_drop = (args.start_e - args.end_e) / max(args.exploration_fraction * total, 1)
    envs.reset(seed=int(rng.integers(2**31)))
    episode: list[Namespace] = []
    losses = {}

    with run.training(total):
        while state.best_return < goal and state.checked_at < total:
            run.tick()
            # Act, and remember. Until some reward comes, there is nothing to exploit.
            best_action = online.act(envs.obs, envs.mask)
            step = envs.step(explorer(best_action, envs.mask, state.epsilon))
            step.strayed, step.keep = step.action != best_action, True
            state.steps += args.num_envs
            if state.unit or state.updates == 0:
                state.epsilon = max(state.epsilon - epsilon_drop * args.num_envs, args.end_e)
            for stored in steps_to_store(args, step, episode, rng):
                replay.add(stored)
            if state.steps <= args.learning_starts or replay.added == 0:
                continue

            # Learn. The first data set the scale of inputs and rewards: any units will do.
            if state.updates == 0:
                online.fit(replay.sample(4096, rng, device).obs)
                target.load_state_dict(online.state_dict())
            state.unit = state.unit or replay.reward_size()
            progress = min(state.steps / total, 1)
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - 0.97 * progress)
            rounds = step.done.sum() if args.update_after == "episode" else 1
            for _ in range(rounds * args.updates):
                batch = replay.sample(args.batch_size, rng, device)
                batch = batch._replace(reward=batch.reward / (state.unit or 1))
                losses = update(batch, online, target, optimizer, args.tau)
                state.updates += 1

            # Check the target network, the steadier one; more often at first.
            gap = args.check_every / (4 if state.steps < 2 * args.check_every else 1)
            if state.steps // gap > state.checked_at // gap or progress == 1:
                returns, _ = play(target.act, check_envs, seed=int(rng.integers(2**31)))
                # DQN can unlearn, so a later policy wins only if it is not clearly worse.
                noise = min(returns.std(), state.best_spread) / math.sqrt(len(returns))
                if returns.mean() >= state.best_return - 3 * noise:
                    best.load_state_dict(target.state_dict())
                    state.best_return, state.best_spread = returns.mean(), returns.std()
                row = {"greedy_return": returns, **envs.recent, **losses}
                run.log(row | {"epsilon": state.epsilon})
                state.checked_at = state.steps

    totals = {"steps": state.steps, "updates": state.updates, **run.clock()}
    return {"best_check_return": state.best_return, "reward_unit": state.unit or 1, **totals}


def make_env(args: Namespace) -> gym.Env:
    """Add any of `gym.wrappers` to change what the agent sees or earns."""
    env = gym.make(args.env_id, args.max_episode_steps, **args.env_kwargs)
    return env


def steps_to_store(args: Namespace, step: Namespace, episode: list, rng: Any) -> list:
    """The step as it is, unless a flag asks for shaping or for selective replay."""
    if args.shape_reward:  # position and angle each cost up to 1, from half their limit
        share_of_limit = np.abs(step.next_obs[:, [0, 2]]) / [2.4, math.radians(12)]
        cost = 2 * np.maximum(share_of_limit - 0.5, 0).sum(axis=1)
        step.reward = np.where(step.terminated, -3.0, 1 - cost)
    if not args.selective_replay:
        return [step]
    episode.append(step)
    if not step.done[0]:
        return []
    for i, each in enumerate(episode[:-3]):  # the last three stay, and those near a cost
        costly = min(each.reward, episode[i + 1].reward) < 1
        each.keep = costly or rng.random() < len(episode) ** -0.5
    return [episode.pop(0) for _ in range(len(episode))]


def play(act: Callable, envs: "Envs", seed: int) -> np.ndarray:
    """One episode in each environment: the returns, and where time ran out."""
    envs.reset(seed)
    while len(envs.first) < len(envs.obs):
        envs.step(act(envs.obs, envs.mask))
    return np.transpose([*envs.first.values()])


def evaluate(args: Namespace) -> dict[str, Any]:
    envs, (agent, spaces) = Envs(args, args.eval_episodes), load_agent(args.folder)
    if (envs.spaces, envs.obs.shape[1]) != (spaces, len(agent.mean)):
        raise UsageError(f"{args.env_id} has other spaces than this policy knows")
    unseen = 2**31 + args.seed * args.eval_episodes  # past every seed of training
    returns, completed = play(agent.act, envs, unseen)
    chance, _ = play(lambda _, mask: (np.random.rand(*mask.shape) + mask).argmax(1), envs, unseen)
    scores = {"eval_return": returns.mean(), "random_return": chance.mean()}
    return scores | {"eval_completed": completed.mean(), "eval_episodes": len(returns)}


# ==== Nothing below this line needs reading in order to change what is above it ====

SCRIPT, OWN_FILES, PACKAGES = "dqn_cartpole", ["policy.gif"], ["torch", "numpy", "gymnasium"]
CURVES, SAVE_EVERY = ["return", "loss", "q_values"], 30  # seconds
SMOKE = {"total_timesteps": 1024, "learning_starts": 256, "check_every": 1024}
MAY_CHANGE = ["total_timesteps", "target_return", "check_episodes", "eval_episodes"]
THIS_CALL = ["folder", "run_dir", "resume", "evaluate", "device", "render", "capture_video"]


class Keywords(argparse.Action):
    def __call__(self, parser: Any, args: Any, words: Any, flag: str | None = None) -> None:
        for word in words:
            key, equals, value = word.partition("=")
            with suppress(ValueError):  # or else it is plain text
                value = json.loads(
                    {"True": "true", "False": "false", "None": "null"}.get(value, value)
                )
            try:
                args.env_kwargs = args.env_kwargs | ({key: value} if equals else json.loads(word))
            except (ValueError, TypeError):
                parser.error(f"{word} is neither KEY=VALUE nor a JSON object")


def complete(args: Namespace) -> Namespace:
    """Refuse what cannot run, and fill in the flags that depend on the task."""
    try:
        spec = Envs(args, 1).envs[0].spec or gym.envs.registration.EnvSpec("Own")
    except (gym.error.Error, ImportError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"cannot use {args.env_id}: {error}") from error
    is_cartpole = spec.entry_point == gym.spec("CartPole-v1").entry_point
    if args.shape_reward and not is_cartpole:
        raise UsageError("--shape-reward is for CartPole only")
    if args.selective_replay and args.num_envs > 1:
        raise UsageError("--selective-replay follows one episode: add --num-envs 1")
    if args.total_timesteps <= args.learning_starts or args.start_e < args.end_e:
        raise UsageError("--total-timesteps must pass --learning-starts, and --start-e --end-e")
    # With no time limit at all, a greedy episode might never end.
    args.max_episode_steps = spec.max_episode_steps or (200 if args.smoke else 10_000)
    if args.target_return is None and is_cartpole and not spec.additional_wrappers:
        args.target_return = float(args.max_episode_steps)
    args.check_episodes = args.check_episodes or (10 if args.target_return is None else 50)
    return args


def layout(space: Any, name: str = "the observation") -> Any:
    """How to flatten a space, in plain values that policy.pt can hold."""
    if isinstance(space, gym.spaces.Dict):
        return {key: layout(part, key) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return dict(enumerate(map(layout, space)))
    if isinstance(space, gym.spaces.Discrete):
        return int(space.start), int(space.start + space.n)
    if space.shape is None:
        raise UsageError(f"{name} is no array: drop it in make_env, as FilterObservation does")
    return None


def flatten(obs: Any, parts: Any) -> np.ndarray:
    if isinstance(parts, dict):
        return np.concatenate([flatten(obs[key], parts[key]) for key in parts])
    return np.ravel(obs) if parts is None else np.arange(*parts) == obs


def observe(views: list, spaces: dict) -> tuple[np.ndarray, np.ndarray]:
    """Each (observation, ..., info) as a row of numbers, and a row of legal actions."""
    rows = np.array([flatten(view[0], spaces["obs"]) for view in views])
    masks = np.ones((len(views), len(range(*spaces["action"]))), bool)
    for i, (obs, *_, info) in enumerate(views):
        masks[i] = (info | obs if isinstance(obs, dict) else info).get("action_mask", True)
    masks[~masks.any(axis=1)] = True  # at an end, none may be legal
    return rows if rows.itemsize == 1 else rows.astype(np.float32), masks


class Envs:
    """Copies of the task, each with a row in `obs` and `mask`. One that ends is reset."""

    def __init__(self, args: Namespace, count: int) -> None:
        self.envs = [make_env(args) for _ in range(count)]
        sees, does = self.envs[0].observation_space, self.envs[0].action_space
        if not isinstance(does, gym.spaces.Discrete):
            raise UsageError(f"DQN needs discrete actions, not a {type(does).__name__}")
        self.spaces = {"obs": layout(sees), "action": layout(does)}
        self.recent: dict = {key: deque(maxlen=100) for key in ("episodic_return", "completed")}
        self.reset(args.seed)

    def reset(self, seed: int) -> None:
        views = [env.reset(seed=seed + i) for i, env in enumerate(self.envs)]
        self.obs, self.mask = observe(views, self.spaces)
        self.returns = np.zeros(len(views))
        self.first: dict[int, tuple] = {}  # the first episode of each, since the reset

    def step(self, action: np.ndarray) -> Namespace:
        chosen = (action + self.spaces["action"][0]).tolist()
        views = [env.step(each) for env, each in zip(self.envs, chosen, strict=True)]
        reward, terminated, truncated = np.array([view[1:4] for view in views], float).T
        step = Namespace(obs=self.obs, action=action, reward=reward)
        step.terminated, step.done = terminated > 0, terminated + truncated > 0
        step.next_obs, step.next_mask = observe(views, self.spaces)
        if not math.isfinite(step.next_obs.sum() + reward.sum()):
            raise UsageError("the environment gave a number that is not finite")
        self.obs, self.mask = step.next_obs.copy(), step.next_mask.copy()
        self.returns += reward
        for i in np.flatnonzero(step.done):
            self.first.setdefault(i, (self.returns[i], 1 - terminated[i]))
            self.recent["episodic_return"].append(self.returns[i])
            self.recent["completed"].append(1 - terminated[i])
            self.obs[[i]], self.mask[[i]] = observe([self.envs[i].reset()], self.spaces)
            self.returns[i] = 0
        return step


def load_agent(run_dir: str | Path) -> tuple[Agent, dict]:
    path = Path(run_dir, "policy.pt")
    agent = Agent(*load_file(path)["shape"])
    return agent, restore({"policy": agent}, path)["spaces"]


def load_policy(run_dir: str | Path) -> Callable[..., int]:
    """A run's best policy: from an observation, and perhaps a mask, to an action."""
    agent, spaces = load_agent(run_dir)

    def policy(obs: Any, mask: Any = True) -> int:
        row, legal = observe([(obs, {"action_mask": mask})], spaces)
        return agent.act(row, legal).item() + spaces["action"][0]

    return policy


def watch(args: Namespace, mode: str) -> None:
    """Play one episode, or its first 1,000 steps, in a window or into a GIF."""
    args.env_kwargs = args.env_kwargs | {"render_mode": mode}
    envs, (agent, _) = Envs(args, 1), load_agent(args.folder)
    frames: list[Any] = []
    with envs.envs[0] as env:
        for _ in range(1000):
            frames.append(env.render() if mode == "rgb_array" else None)
            if envs.step(agent.act(envs.obs, envs.mask)).done[0]:
                break
    if mode == "rgb_array":
        first, *rest = map(Image.fromarray, frames)
        timing = {"duration": max(1000 / env.metadata.get("render_fps", 50), 20), "loop": 0}
        first.save(args.folder / "policy.gif", save_all=True, append_images=rest, **timing)


# ---- The run folder: the same text in every trainer, from here to main ----

FORMAT_VERSION, SOURCE = 2, Path(__file__).read_bytes()
FILES = "checkpoint.pt config.json policy.pt results.json script.py metrics.csv curves.png"
CLOCKS = {"train_seconds": time.perf_counter, "cpu_seconds": time.process_time}
FOLDERS = r'"(\w:)?(/|\\\\)([^"]*(/|\\\\))?'  # of an absolute path, in JSON text


class UsageError(ValueError):
    """A bad flag, file or folder. The message names the cause and the mend."""


def number(kind: type, low: float = -1e18, high: float = 1e18) -> Callable:
    def number(text: str) -> Any:  # an argparse type; an int may be typed as 1e6
        if low <= float(text) <= high and kind(float(text)) == float(text):
            return kind(float(text))
        raise argparse.ArgumentTypeError(f"{text} is no {kind.__name__} from {low} to {high}")

    return number


def parse_run(parser: Any, argv: list[str] | None, task: Callable) -> Namespace:
    """Typed flags win over a saved run's settings, or over those of --smoke."""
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
    saved: dict[str, Any] = SMOKE if typed.smoke else {}
    if folder := typed.resume or typed.evaluate:
        whole = typed.resume or (folder / "checkpoint.pt").exists()
        saved = load_file(folder / ("checkpoint.pt" if whole else "policy.pt"))["settings"]
    parser.set_defaults(**saved)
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


def save_file(path: Path, content: dict[str, Any]) -> None:
    """Whatever happens, the path holds all of the old file or all of the new."""
    content = {"script": SCRIPT, "format_version": FORMAT_VERSION, **content}
    draft = Path(f"{path}.partial")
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


def load_file(path: Path) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        script, age = content["script"], FORMAT_VERSION - content["format_version"]
    except Exception as error:  # torch has one for each kind of damage
        raise UsageError(f"{path} is missing or damaged") from error
    if script != SCRIPT or age:
        mend = "run tools/upgrade_run.py on its folder" if age > 0 else "open it with that"
        raise UsageError(f"{path} is from another {script}.py: {mend}")
    return content


def snapshot(parts: dict[str, Any]) -> dict[str, Any]:
    probes = {name: x.probe().tolist() for name, x in parts.items() if hasattr(x, "probe")}
    return {"parts": {name: x.state_dict() for name, x in parts.items()}, "probes": probes}


def restore(parts: dict[str, Any], path: Path) -> dict[str, Any]:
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
        saved: dict[str, Any] = {"rows": [], "clock": dict.fromkeys(CLOCKS, 0)}
        if args.resume:
            saved = restore(parts, self.folder / "checkpoint.pt")
            vars(state).update(saved["state"])
        elif held := {*FILES.split(), *OWN_FILES} & set(os.listdir(self.folder)):
            raise UsageError(f"{self.folder} holds a {min(held)}: pick another --run-dir")
        self.rows = saved["rows"]
        self.began = {name: now() - saved["clock"][name] for name, now in CLOCKS.items()}

    @contextmanager
    def training(self, total: int) -> Iterator[None]:
        """Saves however the loop ends: by itself, by an error or by a signal."""
        if self.args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(self.folder, purge_step=self.state.steps + 1)
        try:
            with tqdm(total=total, initial=self.state.steps, unit_scale=True) as self.bar:
                yield
            if not (self.folder / "results.json").exists():  # or else no step was taken
                self.save()
        except BaseException:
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

    def log(self, figures: dict[str, Any]) -> None:
        """Add a row to metrics.csv. An array counts as its mean."""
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
        for word, axes in figure.subplot_mosaic([CURVES]).items():
            axes.set(title=word, xlabel="step")
            for key in (key for key in keys if word in key):
                points = [(row["step"], row[key]) for row in self.rows if key in row]
                axes.plot(*np.transpose(points), ".-", label=key.replace("$", r"\$"))
                axes.legend(handles=axes.lines[:5])
        with suppress(OSError):
            figure.savefig(self.folder / "curves.png")


class Console(ObjectWrapper):
    """An output stream that may go away, as a pipe does, and take no run with it."""

    def write(self, text: str) -> None:
        code = self.encoding or "utf-8"
        try:
            print(text.encode(code, "replace").decode(code), end="", file=self._wrapped, flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())


def stop(signum: int, frame: object) -> None:
    if not isinstance(sys.exception(), SystemExit):  # which is saving already
        raise SystemExit(128 + signum)


@contextmanager
def plain_exits() -> Iterator[None]:
    """A signal unwinds the program, and a fault that the user can mend is one line."""
    out, err = Console(sys.stdout), Console(sys.stderr)
    with ExitStack() as stack, redirect_stdout(out), redirect_stderr(err):
        for each in signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", 0):
            with suppress(ValueError):  # a thread gets no signals, and Windows no SIGHUP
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
    torch.set_num_threads(1)  # more only slow down matrices of this size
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
        watch(args, "rgb_array")
    if args.render:
        watch(args, "human")


if __name__ == "__main__":
    main()
