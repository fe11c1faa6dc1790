# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.13",
#     "numpy>=2.4",
#     "gymnasium[classic-control]>=1.4",
#     "matplotlib>=3.11",
#     "pillow>=13.0",
#     "filelock>=3.20",
#     "tqdm>=4.70",
# ]
# ///
"""Double DQN with n-step returns on vectorised Gymnasium environments.

    python dqn_cartpole.py                                  # solves CartPole-v1 in seconds
    python dqn_cartpole.py --num-envs 16 --n-step 3 --tensorboard
    python dqn_cartpole.py --evaluate runs/NAME --capture-video

Papers: DQN (Mnih et al. 2015), double targets (van Hasselt et al. 2016), n-step returns
(Sutton and Barto 2018, chapter 7).

To change it, start at `QNetwork` (the model), `td_target` (the rule) or `update` (the loss).
"""

from __future__ import annotations

import argparse
import copy
import csv
import gc
import json
import math
import os
import random
import re
import shlex
import signal
import sys
import threading
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from datetime import datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

__all__ = ["QNetwork", "load_policy", "main"]

MAY_CHANGE = ["total_timesteps", "target_return"]  # the settings that a resumed run may change
SMOKE = {"total_timesteps": 1024, "learning_starts": 256, "num_envs": 16, "check_every": 256}
CHECK_EPISODES, FINAL_EPISODES = 50, 100
VALUE_SCALE = 10  # on the network's output, so that Adam's small steps soon reach values of 100


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = Parser(description=__doc__)
    count, share = number(int, 1), number(float, 0, 1)

    flag = parser.add_argument_group("task").add_argument
    flag("--env-id", default="CartPole-v1", help="flat observations and discrete actions")
    flag("--max-episode-steps", type=count, help="time limit, in place of the environment's own")
    flag("--total-timesteps", type=count, default=400_000, help="budget, over all environments")
    flag("--target-return", type=number(float), help="stop here; on CartPole, its time limit")
    flag("--check-every", type=count, default=5120, help="steps between greedy checks")

    flag = parser.add_argument_group("learning").add_argument
    flag("--num-envs", type=count, default=128, help="environments stepped together")
    flag("--hidden-size", type=count, default=64, help="width of the two hidden layers")
    flag("--learning-rate", type=number(float, 1e-12), default=0.01, help="of Adam")
    flag("--buffer-size", type=count, default=20_000, help="transitions in replay")
    flag("--batch-size", type=count, default=256, help="transitions in an update")
    flag("--gamma", type=share, default=0.995, help="discount")
    flag("--n-step", type=count, default=8, help="rewards in a target before it bootstraps")
    flag("--tau", type=share, default=0.7, help="how far the target network moves per update")
    flag("--start-e", type=share, default=1.0, help="first exploration rate")
    flag("--end-e", type=share, default=0.15, help="last exploration rate")
    flag("--exploration-fraction", type=share, default=0.02, help="of the budget, to reach end-e")
    flag("--explore-repeat", type=count, default=1, help="steps before a random action changes")
    flag("--learning-starts", type=number(int, 0), default=2000, help="steps before any update")
    flag("--updates", type=count, default=1, help="updates in each round of learning")

    flag = parser.add_argument_group("the original recipes").add_argument
    flag("--update-after", choices=["step", "episode"], default="step", help="when a round comes")
    flag("--selective-replay", action="store_true", help="store only part of each episode")
    flag("--shape-reward", action="store_true", help="CartPole: charge for nearing a limit")

    flag = parser.add_run_flags()
    flag("--render", action="store_true", help="show each new best policy, and the result")
    flag("--capture-video", action="store_true", help="write policy.gif")

    args = parser.parse_run(argv)
    if args.total_timesteps <= args.learning_starts + args.n_step * args.num_envs:
        parser.error("the budget ends before learning starts: raise --total-timesteps")
    if args.buffer_size < max(args.batch_size, args.num_envs):
        parser.error("--buffer-size must be at least --batch-size and --num-envs")
    if args.start_e < args.end_e:
        parser.error(f"exploration only falls: --start-e must be at least --end-e ({args.end_e})")
    if args.selective_replay and args.num_envs > 1:
        parser.error("--selective-replay follows one episode at a time: add --num-envs 1")
    if args.shape_reward and "CartPole" not in args.env_id:
        parser.error(f"--shape-reward is for CartPole only: leave it out for {args.env_id}")
    return args


# ---- Network -------------------------------------------------------------------------------------


class QNetwork(nn.Module):
    """Observations (batch, obs_size) to the value of each action (batch, num_actions)."""

    def __init__(self, obs_size: int, num_actions: int, hidden_size: int) -> None:
        super().__init__()
        self.obs_mean = nn.Buffer(torch.zeros(obs_size))
        self.obs_std = nn.Buffer(torch.ones(obs_size))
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
            nn.init.zeros_(parameter)  # no action starts with a head start to unlearn

    def forward(self, obs: Tensor) -> Tensor:
        return VALUE_SCALE * self.head(self.body((obs - self.obs_mean) / self.obs_std))

    def standardise_on(self, obs: Tensor) -> None:
        """Give every input the same spread: raw, the pole's angle is drowned by its speed."""
        std = obs.std(dim=0, correction=0)
        self.obs_mean.copy_(obs.mean(dim=0))
        self.obs_std.copy_(torch.where(std > 1e-6, std, 1))


@torch.no_grad()
def greedy(network: QNetwork, obs: np.ndarray) -> np.ndarray:
    device = next(network.parameters()).device
    values = network(torch.as_tensor(obs, dtype=torch.float32, device=device))
    return values.argmax(dim=1).cpu().numpy()


# ---- Replay --------------------------------------------------------------------------------------


class Step(NamedTuple):
    """One step of every environment: each field has a row per environment."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    done: np.ndarray  # terminated, or cut by the time limit
    keep: np.ndarray  # False for rows that must stay out of replay


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor  # the discounted sum of up to n rewards
    next_obs: Tensor  # the observation after the last of them
    discount: Tensor  # what the value of next_obs counts for


class ReplayBuffer:
    """A ring of n-step transitions. A step goes in once the n - 1 after it are known."""

    def __init__(self, size: int, obs_size: int, n_step: int, gamma: float) -> None:
        obs, scalar = np.zeros((size, obs_size), np.float32), np.zeros(size, np.float32)
        action = np.zeros(size, np.int64)
        self.columns: list[np.ndarray] = [obs, action, scalar, obs.copy(), scalar.copy()]
        self.window: deque[Step] = deque(maxlen=n_step)
        self.size, self.gamma, self.added = size, gamma, 0

    def __len__(self) -> int:
        return min(self.added, self.size)

    def add(self, step: Step) -> None:
        self.window.append(step)
        if len(self.window) != self.window.maxlen:
            return
        # Fold the window from its end. Where an episode ended, forget all that came after.
        reward, discount, next_obs = np.zeros(1), np.ones(1), step.next_obs
        for later in reversed(self.window):
            reward = later.reward + self.gamma * np.where(later.done, 0, reward)
            discount = self.gamma * np.where(later.done, ~later.terminated, discount)
            next_obs = np.where(later.done[:, None], later.next_obs, next_obs)
        first = self.window[0]
        fields = first.obs, first.action, reward, next_obs, discount
        self.store([field[first.keep] for field in fields])

    def store(self, fields: list[np.ndarray]) -> None:
        rows = (self.added + np.arange(len(fields[0]))) % self.size
        for column, field in zip(self.columns, fields, strict=True):
            column[rows] = field
        self.added += len(rows)

    def sample(self, count: int, rng: np.random.Generator, device: torch.device) -> Batch:
        rows = rng.integers(len(self), size=count)
        return Batch(*(torch.from_numpy(column[rows]).to(device) for column in self.columns))

    def state_dict(self) -> dict[str, Tensor]:
        oldest_first = np.arange(self.added - len(self), self.added) % self.size
        fields = (torch.from_numpy(column[oldest_first]) for column in self.columns)
        return dict(zip(Batch._fields, fields, strict=True))

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.store([state[name].numpy() for name in Batch._fields])


def select_steps(episode: list[Step], rng: np.random.Generator) -> list[Step]:
    """Selective replay: the last 3 steps, about sqrt(length) at random, and those near a cost."""
    keep = rng.random(len(episode)) < len(episode) ** -0.5
    costly = np.concatenate([step.reward for step in episode]) < 1
    keep |= costly | np.append(costly[1:], False)
    keep[-3:] = True
    return [step._replace(keep=step.keep & k) for step, k in zip(episode, keep, strict=True)]


# ---- Learning ------------------------------------------------------------------------------------


@torch.no_grad()
def td_target(batch: Batch, online: QNetwork, target: QNetwork) -> Tensor:
    """Double DQN: the online network picks the action, the target network values it."""
    best = online(batch.next_obs).argmax(dim=1, keepdim=True)  # (batch, 1)
    # discount is 0 after a termination but not after a time limit, where the state lives on.
    return batch.reward + batch.discount * target(batch.next_obs).gather(1, best).squeeze(1)


def update(
    batch: Batch, online: QNetwork, target: QNetwork, optimizer: torch.optim.Optimizer, tau: float
) -> dict[str, Tensor]:
    """One gradient step towards the TD target; then the target network follows."""
    online.train()  # only here: BatchNorm and Dropout rest while it acts and gives targets
    q = online(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
    online.eval()
    loss = F.mse_loss(q, td_target(batch, online, target))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        for follower, leader in zip(target.parameters(), online.parameters(), strict=True):
            follower.lerp_(leader, tau)
        for statistic, latest in zip(target.buffers(), online.buffers(), strict=True):
            statistic.copy_(latest)
    return {"td_loss": loss.detach(), "q_values": q.detach().mean()}


def train(args: Namespace) -> tuple[Path, dict[str, Any]]:
    obs_size, num_actions, first_action = inspect_env(args)
    device = pick_device(args.device, auto="cpu")  # a network this small is fastest there
    seed_all(args.seed)
    shape = [obs_size, num_actions, args.hidden_size]
    online = QNetwork(*shape).to(device).eval()
    target, best = copy.deepcopy(online), copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters(), args.learning_rate, fused=True)
    replay = ReplayBuffer(args.buffer_size, obs_size, args.n_step, args.gamma)
    parts = {"online": online, "target": target, "best": best, "adam": optimizer, "replay": replay}
    state = Namespace(steps=0, updates=0, epsilon=args.start_e, best_return=None)
    run = Run(args, args.env_id, parts, state, partial(describe_policy, best, shape, first_action))

    rng = np.random.default_rng([args.seed, state.steps])
    envs, check_envs = make_envs(args, args.num_envs), make_envs(args, CHECK_EPISODES)
    obs, _ = envs.reset(seed=int(rng.integers(2**31)))
    resetting, returns = np.zeros(args.num_envs, bool), np.zeros(args.num_envs)
    random_action = np.zeros(args.num_envs, int)
    recent: deque[tuple[float, bool]] = deque(maxlen=100)  # episodes: (return, completed)
    episode: list[Step] = []
    losses: dict[str, Any] = {"td_loss": None, "q_values": None}
    exploring_steps = max(args.exploration_fraction * args.total_timesteps, 1)
    epsilon_drop = (args.start_e - args.end_e) * args.num_envs / exploring_steps

    def finished() -> bool:
        if state.steps >= args.total_timesteps:
            return True
        if state.updates == 0 or state.best_return is None or args.target_return is None:
            return False
        return state.best_return >= args.target_return

    if finished():
        print("This run has met its --target-return or --total-timesteps: raise it to go on.")
    with run.training(args.total_timesteps, state.steps):
        while not finished() and run.goes_on():
            # Act.
            explore = rng.random(args.num_envs) < state.epsilon
            if state.steps // args.num_envs % args.explore_repeat == 0:
                random_action = rng.integers(num_actions, size=args.num_envs)
            action = np.where(explore, random_action, greedy(online, obs))
            next_obs, reward, terminated, truncated, _ = envs.step(action + first_action)
            done = terminated | truncated
            state.steps += args.num_envs
            state.epsilon = max(state.epsilon - epsilon_drop, args.end_e)
            returns += reward
            recent.extend(zip(returns[done], ~terminated[done], strict=True))
            returns[done] = 0

            # Remember. The step after an episode's end only resets it, and is no transition.
            if args.shape_reward:
                reward = shaped_reward(next_obs, terminated)
            step = Step(obs, action, reward, next_obs, terminated, done, keep=~resetting)
            obs, resetting = next_obs, done
            if not args.selective_replay:
                replay.add(step)
            else:
                episode.append(step)
                if done[0]:
                    for selected in select_steps(episode, rng):
                        replay.add(selected)
                    episode.clear()

            # Learn.
            if state.steps > args.learning_starts and len(replay) > 0:
                if state.updates == 0 and hasattr(online, "standardise_on"):
                    online.standardise_on(replay.sample(4096, rng, device).obs)
                    target.load_state_dict(online.state_dict())
                rounds = done.sum() if args.update_after == "episode" else 1
                for _ in range(rounds * args.updates):
                    batch = replay.sample(args.batch_size, rng, device)
                    losses = update(batch, online, target, optimizer, args.tau)
                    state.updates += 1

            # Check the greedy policy and keep the best, because DQN can unlearn what it had.
            # The target network plays: as a running mean of the online one, it is the steadier.
            if state.steps % args.check_every < args.num_envs or finished():
                score, _ = play(target, check_envs, seed=int(rng.integers(2**31)))
                if state.best_return is None or score > state.best_return:
                    state.best_return = score
                    best.load_state_dict(target.state_dict())
                    if args.render:
                        watch(args, lambda obs: greedy(best, obs[None])[0] + first_action, "human")
                mean_return, completed = np.mean(recent, axis=0) if recent else (None, None)
                row = {"greedy_return": score, "episodic_return": mean_return, **losses}
                run.log(state.steps, row | {"completed": completed, "epsilon": state.epsilon})

    if state.updates == 0:
        raise UsageError("no episode ended, so nothing was learnt: raise --total-timesteps")
    totals = {"steps": state.steps, "updates": state.updates, **run.clock()}
    return run.folder, {"best_check_return": state.best_return, **totals}


# ---- Environment ---------------------------------------------------------------------------------


def make_envs(args: Namespace, count: int) -> gym.vector.VectorEnv:
    """Environments that reset on the step after an episode ends, as Gymnasium's do by default."""
    return gym.make_vec(args.env_id, count, max_episode_steps=args.max_episode_steps)


def shaped_reward(next_obs: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """Position and angle each cost up to 1 once past half of their limit; failure pays -3."""
    share_of_limit = np.abs(next_obs[:, [0, 2]]) / [2.4, math.radians(12)]
    cost = 2 * np.maximum(share_of_limit - 0.5, 0).sum(axis=1)
    return np.where(terminated, -3.0, 1 - cost)


# ---- Evaluation ----------------------------------------------------------------------------------


def play(network: QNetwork, envs: gym.vector.VectorEnv, seed: int) -> tuple[float, float]:
    """One greedy episode in each environment: the mean return, and the share that lasted."""
    assert isinstance(envs.single_action_space, gym.spaces.Discrete)
    first_action = envs.single_action_space.start
    obs, _ = envs.reset(seed=seed)
    returns, playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    completed = np.zeros(envs.num_envs, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(greedy(network, obs) + first_action)
        returns += reward * playing
        completed |= playing & truncated & ~terminated
        playing &= ~(terminated | truncated)
    return float(returns.mean()), float(completed.mean())


def evaluate(args: Namespace, folder: Path) -> dict[str, Any]:
    network, saved = load_network(folder)
    if list(inspect_env(args)[:2]) != saved["shape"][:2]:
        raise UsageError(f"{args.env_id} has other observations or actions than this policy knows")
    # Training and its checks take seeds below 2**31, so these episodes are new to the policy.
    seed = 2**31 + args.seed * FINAL_EPISODES
    score, completed = play(network, make_envs(args, FINAL_EPISODES), seed)
    return {"eval_return": score, "eval_completed": completed, "eval_episodes": FINAL_EPISODES}


# ==== Nothing below this line needs reading in order to change what is above it ===================

SCRIPT = "dqn_cartpole"
PACKAGES = ["torch", "numpy", "gymnasium"]  # their versions go into config.json
SAVE_EVERY = 30  # seconds
OLD_SETTINGS: dict[str, Any] = {}  # for a run that is older than a flag: the value that it had then


def describe_policy(network: nn.Module, shape: list[int], first_action: int) -> dict[str, Any]:
    return {"shape": shape, "first_action": first_action, "q": network.state_dict()}


def inspect_env(args: Namespace) -> tuple[int, int, int]:
    """Refuse what DQN cannot play, and fill in the settings that depend on the environment.

    Returns the size of an observation, the number of actions, and the first action's number.
    """
    try:
        env = gym.make(args.env_id)
    except (gym.error.Error, ImportError, ValueError) as error:
        raise UsageError(f"cannot make --env-id {args.env_id}: {error}") from error
    observations, actions = env.observation_space, env.action_space
    env.close()
    if not isinstance(actions, gym.spaces.Discrete):
        kind = type(actions).__name__
        raise UsageError(f"DQN needs discrete actions, but those of {args.env_id} are a {kind}")
    if observations.shape is None or len(observations.shape) != 1:
        kind = f"{type(observations).__name__} of shape {observations.shape}"
        raise UsageError(f"observations must be flat vectors, but {args.env_id} gives a {kind}")
    if (args.render or args.capture_video) and "rgb_array" not in env.metadata["render_modes"]:
        raise UsageError(f"{args.env_id} draws nothing: leave out --render and --capture-video")
    # Without any time limit, a greedy check might never end.
    own_limit = env.spec and env.spec.max_episode_steps
    args.max_episode_steps = args.max_episode_steps or own_limit or 10_000
    if args.target_return is None and "CartPole" in args.env_id:
        args.target_return = float(args.max_episode_steps)
    return observations.shape[0], int(actions.n), int(actions.start)


def watch(args: Namespace, policy: Callable[[Any], int], mode: str) -> list[Any]:
    """Play one episode, in a window ("human") or into a list of frames ("rgb_array")."""
    with gym.make(args.env_id, args.max_episode_steps, render_mode=mode) as env:
        obs, _ = env.reset(seed=args.seed)
        frames, done = [], False
        while not done:
            if mode == "rgb_array":
                frames.append(env.render())
            obs, _, terminated, truncated, _ = env.step(policy(obs))
            done = terminated or truncated
    return frames


def load_network(run_dir: str | Path) -> tuple[QNetwork, dict[str, Any]]:
    path = Path(run_dir, "policy.pt")
    saved = load_file(path)
    with restoring(path):
        network = QNetwork(*saved["shape"]).eval()
        network.load_state_dict(saved["q"])
    return network, saved


def load_policy(run_dir: str | Path) -> Callable[[np.ndarray], int]:
    """The best policy of a run, as a function from one observation to its greedy action."""
    network, saved = load_network(run_dir)
    return lambda obs: int(greedy(network, np.asarray(obs)[None])[0]) + saved["first_action"]


def save_gif(path: Path, frames: list[np.ndarray], fps: float) -> None:
    from PIL import Image

    first, *rest = map(Image.fromarray, frames)
    with atomic(path) as file:
        first.save(file, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)


# ---- Flags and the run folder: the same text in every trainer, from here to main ----------------

FORMAT_VERSION = 1
THIS_CALL = ["run_dir", "resume", "evaluate", "device", "render", "capture_video"]  # not saved
TRAINED = ["checkpoint.pt", "policy.pt", "results.json"]
CLOCKS = {"train_seconds": time.perf_counter, "cpu_seconds": time.process_time}
PATIENCE = 1  # seconds that the loop has to notice a signal, before it is broken into


class UsageError(ValueError):
    """A bad flag, file or folder. The message names the cause and the mend."""


def number(kind: type, low: float = -math.inf, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type: a finite int or float from low to high. An int may be typed as 1e6."""

    def number(text: str) -> Any:  # argparse puts this name in its own messages
        value = float(text)
        if not (math.isfinite(value) and low <= value <= high and kind(value) == value):
            noun = "whole number" if kind is int else "number"
            raise argparse.ArgumentTypeError(f"{text} is not a {noun} from {low} to {high}")
        return kind(value)

    return number


class Parser(argparse.ArgumentParser):
    class Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
        """Shows the defaults, and the docstring as it is laid out."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=self.Help, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def add_run_flags(self) -> Callable[..., argparse.Action]:
        flag = self.add_argument_group("run").add_argument
        flag("--seed", type=number(int, 0, 2**31), default=1, help="the same seed, the same run")
        flag("--smoke", action="store_true", help="a few steps of every stage, in seconds")
        flag("--run-dir", metavar="DIR", help="in place of runs/ENV__SCRIPT__SEED__TIME")
        flag("--resume", metavar="DIR", help="go on with this run")
        flag("--evaluate", metavar="DIR", help="score this run's policy, without training")
        flag("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto", help="for torch")
        flag("--tensorboard", action="store_true", help="also log to TensorBoard")
        return flag

    def parse_run(self, argv: list[str] | None, task_defaults: Callable | None = None) -> Namespace:
        """Typed flags win over a saved run's or --smoke's, and those over the task's defaults."""
        args = self.parse_args(argv)
        if args.resume and (args.evaluate or args.run_dir):
            self.error("--resume goes on in its own folder: leave out --evaluate and --run-dir")
        settings: dict[str, Any] = SMOKE if args.smoke else {}
        if args.evaluate:
            settings = OLD_SETTINGS | load_file(Path(args.evaluate, "policy.pt"))["settings"]
        elif args.resume:
            settings = OLD_SETTINGS | load_file(Path(args.resume, "config.json"))["settings"]
        self.set_defaults(**settings)
        if task_defaults:
            self.set_defaults(**task_defaults(self.parse_args(argv)) | settings)
        return self.parse_args(argv)


def pick_device(name: str, auto: str = "cpu") -> torch.device:
    device = torch.device(auto if name == "auto" else name)
    if not torch.get_device_module(device).is_available():
        raise UsageError(f"torch finds no {device} device here: use --device cpu")
    return device


def seed_all(seed: int) -> None:
    """The global generators too, since a user's environment may draw from them."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Whatever happens meanwhile, the path holds either all of the old file or all of the new."""
    draft = path.with_name(path.name + ".partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
        raise OSError(f"cannot write {path}: is the disk full or read-only? ({error})") from error
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other processes out. The system lets go of the lock however this one ends."""
    if folder.is_file():
        raise UsageError(f"{folder} is a file: name a folder")
    try:
        held = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise UsageError(f"another process is using {folder}: wait for it, or stop it") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows, filelock removes the file itself
                (folder / ".lock").unlink()


def save_file(path: Path, content: dict[str, Any]) -> None:
    """Write a .json or .pt file, stamped so that `load_file` knows it again."""
    content = {"script": SCRIPT, "format_version": FORMAT_VERSION, **content}
    with atomic(path) as file:
        if path.suffix == ".json":
            file.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")
        else:
            torch.save(content, file)


def load_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UsageError(f"{path} does not exist: name the folder of a {SCRIPT} run")
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
        script, newer = content["script"], content["format_version"] > FORMAT_VERSION
    except Exception as error:  # torch has a different exception for each kind of damage
        raise UsageError(f"{path} is damaged or is not from {SCRIPT}: restore it") from error
    if script != SCRIPT:
        raise UsageError(f"{path} is from {script}.py: open it with that script")
    if newer:
        raise UsageError(f"{path} is from a newer {SCRIPT}.py: update this one")
    return content


@contextmanager
def restoring(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"{path} does not fit: use the copy of the script that made it") from error


def is_finite(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(is_finite, value.values()))
    return not isinstance(value, Tensor) or bool(value.isfinite().all())


class Run:
    """A run's folder, clock and progress bar.

    A checkpoint holds `parts`, each with a state_dict, and `state`, a namespace of plain values.
    With --resume, both are restored in place. `policy` gives what policy.pt holds, if anything yet.
    """

    def __init__(
        self, args: Namespace, task: str, parts: dict, state: Namespace, policy: Callable = dict
    ) -> None:
        stamp = datetime.now().strftime("%Y%m%d-%H%M%S-%f")[:-3]
        name = re.sub(r"[^\w-]", "-", f"{task}__{SCRIPT}__{args.seed}__{stamp}")
        self.folder = Path(args.resume or args.run_dir or f"runs/{name}")
        settings = {key: value for key, value in vars(args).items() if key not in THIS_CALL}
        self.settings = json.loads(json.dumps(settings, default=str))  # as a resume will read them
        self.args, self.parts, self.state, self.policy = args, parts, state, policy
        self.rows: list[dict[str, Any]] = []
        self.columns: list[str] = []
        self.spent = dict.fromkeys(CLOCKS, 0.0)
        self.started: dict[str, float] = {}  # empty while the clocks stand still
        self.interrupted = 0  # by which signal
        # A run that was killed before its first save starts afresh.
        if args.resume and any((self.folder / name).exists() for name in TRAINED):
            self.restore(self.folder / "checkpoint.pt")

    def restore(self, path: Path) -> None:
        saved = load_file(path)
        for key, value in (OLD_SETTINGS | saved["settings"]).items():
            if key not in [*MAY_CHANGE, "tensorboard"] and self.settings.get(key, value) != value:
                flag = "--" + key.replace("_", "-")
                raise UsageError(f"{path} was trained with {flag} {value}: start anew to change it")
        with restoring(path):
            for name, part in self.parts.items():
                part.load_state_dict(saved["parts"][name])
            vars(self.state).update(saved["state"])
            self.rows, self.spent = saved["rows"], saved["clock"]

    @contextmanager
    def training(self, total: int, done: int) -> Iterator[None]:
        """Holds the folder while the loop runs, and saves however that ends."""
        with locked(self.folder), self.catching_signals():
            self.begin(total, done)
            try:
                with self.bar, self.board or nullcontext():
                    yield
            except KeyboardInterrupt:
                self.interrupted = self.interrupted or signal.SIGINT
            except Exception as error:  # the task has gone wrong, but the learning so far has not
                if self.rows and not isinstance(error, FloatingPointError):
                    self.finish(early=True)
                raise
            self.finish(early=bool(self.interrupted))
        if self.interrupted:
            raise SystemExit(128 + self.interrupted)

    def begin(self, total: int, done: int) -> None:
        held = {file.name for file in self.folder.iterdir()}
        if held & {*TRAINED, "metrics.csv"} and not self.args.resume:
            raise UsageError(f"{self.folder} holds a run: --resume it, or pick another --run-dir")
        if "config.json" in held:
            load_file(self.folder / "config.json")  # which refuses somebody else's
        self.board = self.open_board() if self.args.tensorboard else None
        versions = {"python": sys.version.split()[0]} | {name: version(name) for name in PACKAGES}
        save_file(self.folder / "config.json", {"settings": self.settings, "versions": versions})
        self.bar = tqdm(total=total, initial=done, unit="step", unit_scale=True)
        self.started = {name: now() for name, now in CLOCKS.items()}
        self.saved_at = time.perf_counter()

    def finish(self, early: bool) -> None:
        self.spent, self.started = self.clock(), {}
        self.save()
        if early:
            python = ["python"] if sys.argv[0].endswith(".py") else []  # or an installed command
            words = [*python, Path(sys.argv[0]).as_posix(), "--resume", self.folder.as_posix()]
            print(f"Saved. To go on: {shlex.join(words)}")

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Ctrl-C, SIGTERM and a closed terminal set `interrupted`, which ends the loop."""
        stops, resend = [signal.SIGINT, signal.SIGTERM], signal.raise_signal
        if sys.platform != "win32":
            resend = partial(os.kill, os.getpid())  # which also wakes a loop that sleeps
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
                stops.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            stops = []  # Python gives it no signals
        self.alarm = threading.Timer(PATIENCE, resend, [signal.SIGINT])
        before = {stop: signal.signal(stop, self.interrupt) for stop in stops}
        try:
            yield
        finally:
            self.alarm.cancel()
            for stop, handler in before.items():
                signal.signal(stop, handler)

    def interrupt(self, signum: int, frame: object) -> None:
        """A loop that is too busy to notice, as in a long check, is broken into by the alarm."""
        if not self.interrupted:
            self.interrupted, self.deadline = signum, time.perf_counter() + PATIENCE / 2
            self.alarm.start()
        elif self.started and time.perf_counter() > self.deadline:  # never in the last save
            raise KeyboardInterrupt

    def goes_on(self) -> bool:
        """For each turn of the loop: shows progress, saves if that is due, and heeds a signal."""
        self.bar.update(min(self.state.steps, self.bar.total) - self.bar.n)
        if time.perf_counter() - self.saved_at > SAVE_EVERY and not self.interrupted:
            self.save()
        return not self.interrupted

    def clock(self) -> dict[str, float]:
        """Seconds of training so far, on the wall and on the CPU, over all resumes."""
        running = {name: CLOCKS[name]() - then for name, then in self.started.items()}
        return {name: spent + running.get(name, 0) for name, spent in self.spent.items()}

    def open_board(self) -> Any:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise UsageError("--tensorboard needs its package: pip install tensorboard") from error
        return SummaryWriter(self.folder, purge_step=self.rows[-1]["step"] + 1 if self.rows else 0)

    def log(self, step: int, figures: dict[str, Any]) -> None:
        """Add a row to metrics.csv. An array counts as its mean, and None leaves a cell empty."""
        array = partial(torch.as_tensor, dtype=torch.float64, device="cpu")
        known = {key: array(x).mean().item() for key, x in figures.items() if x is not None}
        if not all(math.isfinite(known[key]) for key in known if "loss" in key):
            raise FloatingPointError(f"the loss is not finite at step {step}")
        self.bar.set_postfix(dict(list(known.items())[:1]), refresh=False)
        clock = self.clock()
        known["SPS"] = step / max(clock["train_seconds"], 1e-6)
        self.rows.append({"step": step, **figures, **known, **clock})
        self.write_metrics(whole=not self.rows[-1].keys() <= set(self.columns))
        if self.board:
            for key, value in known.items():
                group = "losses" if "loss" in key or "q_values" in key else "charts"
                self.board.add_scalar(f"{group}/{key}", value, step)

    def write_metrics(self, whole: bool) -> None:
        """Append the last row, or write all the rows under a header that has every key so far."""
        path = self.folder / "metrics.csv"
        with path.open("w" if whole else "a", encoding="utf-8", newline="") as file:
            if whole:
                keys = dict.fromkeys(key for row in self.rows for key in row)
                self.columns = sorted(keys, key=lambda key: key in ("SPS", *CLOCKS))  # those last
                csv.writer(file).writerow(self.columns)
            csv.DictWriter(file, self.columns).writerows(self.rows if whole else self.rows[-1:])

    def save(self) -> None:
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        if not is_finite(parts):
            raise FloatingPointError("the weights are not finite")
        progress = {"state": vars(self.state), "rows": self.rows, "clock": self.clock()}
        settings = {"settings": self.settings}
        save_file(self.folder / "checkpoint.pt", settings | progress | {"parts": parts})
        if policy := self.policy():
            save_file(self.folder / "policy.pt", settings | policy)
        (self.folder / "results.json").unlink(missing_ok=True)  # it scored an older policy
        self.write_metrics(whole=True)
        self.draw_curves()
        self.saved_at = time.perf_counter()

    def draw_curves(self) -> None:
        from matplotlib.figure import Figure  # here, so that training starts sooner

        figure = Figure(figsize=(12, 3.6))
        figure.subplots_adjust(left=0.06, right=0.98, bottom=0.15, wspace=0.25)
        panels = {"return": "Return", "loss": "Loss", "q_values": "Q-values"}
        for axes, (word, title) in zip(figure.subplots(1, 3), panels.items(), strict=True):
            for key in (key for key in self.columns if word in key):
                points = [(row["step"], row[key]) for row in self.rows if row.get(key) is not None]
                axes.plot(*np.reshape(points, (-1, 2)).T, ".-", ms=3, lw=1, label=key)
                axes.legend(fontsize=8)
            axes.set(title=title, xlabel="step")
            axes.ticklabel_format(axis="x", scilimits=(0, 4))
            axes.grid(alpha=0.3)
        with atomic(self.folder / "curves.png") as file:
            figure.savefig(file, format="png")


class Console:
    """An output stream that may go away, as a pipe or a terminal does, and take no run with it."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> None:
        encoding = self.stream.encoding or "utf-8"  # any console can then print any path
        try:
            self.stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self.stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn the failures that a user can mend into one line and an exit status."""
    stdout, stderr = Console(sys.stdout), Console(sys.stderr)
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):  # type: ignore[type-var]
            yield
    except (UsageError, OSError, MemoryError) as error:
        full = "out of memory: lower --buffer-size or --batch-size"
        print(f"error: {full if isinstance(error, MemoryError) else error}", file=stderr)
        raise SystemExit(2) from None
    except FloatingPointError as error:
        mend = "any earlier checkpoint is untouched; try a lower --learning-rate"
        raise SystemExit(f"error: {error}; {mend}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def main(argv: list[str] | None = None) -> None:
    with plain_errors():
        args = parse_args(argv)
        torch.set_num_threads(1)  # more threads only slow down matrices of this size
        folder, totals = (Path(args.evaluate), {}) if args.evaluate else train(args)
        with nullcontext() if args.evaluate else locked(folder):
            results = evaluate(args, folder) | totals
            if not args.evaluate:
                save_file(folder / "results.json", results)
        for name, value in results.items():
            print(f"{name:<20}{round(value, 2):>12,}")
        if args.capture_video:
            save_gif(folder / "policy.gif", watch(args, load_policy(folder), "rgb_array"), fps=50)
        if args.render:
            watch(args, load_policy(folder), "human")
        print(f"Run folder: {folder}")


if __name__ == "__main__":
    main()
    gc.freeze()  # or Python spends a last second collecting torch's objects
