# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.10",
#     "matplotlib>=3.9.2",
#     "mss>=10.2",
#     "pydirectinput>=1.0.4; sys_platform == 'win32'",
#     "python-xlib>=0.33; sys_platform == 'linux'",
#     "pillow>=10.4",
#     "pygame-ce>=2.5.2",
#     "filelock>=3.30",
#     "tqdm>=4.66",
# ]
# ///
"""Branching DQN that learns a Hollow Knight boss from the screen.

    python dqn_hollow_knight.py --practice     # needs no game
    python dqn_hollow_knight.py --record mine  # you fight, about 15 times
    python dqn_hollow_knight.py --fights mine --hours 8

Papers: branching heads (Tavakoli 2018), demonstrations (Hester 2018), shifts
(Kostrikov 2021), prioritised replay (Schaul 2016), Muon (Jordan 2024).
To change it, start at `ACTS`, `Referee.reward`, `QNetwork` or `td_target`.
"""

import argparse
import copy
import csv
import ctypes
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
import zlib
from argparse import Namespace
from collections import deque, namedtuple
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import mss
import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock, Timeout
from matplotlib.figure import Figure
from PIL import Image, ImageDraw
from torch import Tensor, nn
from tqdm import tqdm

# Each step is a move and an act, which list their buttons.
MOVES = ["", "left", "right"]
ACTS = {"basic": ["", "attack", "jump", "long-jump", "jump attack", "long-jump attack"]}
ACTS["full"] = [*ACTS["basic"], "up attack", "cast", "up cast", "down cast", "dash"]
KEYS = {"left": "left", "right": "right", "up": "up", "down": "down"}
KEYS |= {"jump": "z", "attack": "x", "dash": "c", "cast": "f"}

STEP_SECONDS, PRESS_SECONDS, MAX_FIGHT_STEPS = 0.165, 0.12, 2000
STACK, HEIGHT, WIDTH = 4, 43, 76  # the frames that the agent sees
SHIFT = 2  # updates crop them up to this far off the middle
CROP = HEIGHT - 2 * SHIFT, WIDTH - 2 * SHIFT


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    flag, count, share = parser.add_argument, number(int, 1), number(float, 0, 1)
    flag("--practice", action="store_true", help="fight the built-in boss")
    flag("--record", type=Path, metavar="DIR", help="store fights that you play")
    flag("--fights", type=Path, nargs="+", default=[], help="recordings or runs")
    flag("--actions", choices=list(ACTS), default="basic", help="full: spells, dash")
    flag("--total-timesteps", type=count, help="200,000 (15 hours); practice: 60,000")
    flag("--hours", type=number(float, 1e-6), help="a budget, over all resumes")
    flag("--eval-episodes", type=count, help="final fights: 10; practice: 100")
    flag("--render", action="store_true", help="show the practice fights")
    flag("--capture-video", action="store_true", help="write one to policy.gif")

    flag("--masks", type=number(int, 1, 11), default=9, help="at full health")
    flag("--keys", nargs="+", default=[], help="such as jump=space attack=j")
    flag("--window-title", default="Hollow Knight", help="the whole title")
    flag("--hud-offset", nargs=2, type=number(int, -14, 14), default=[0, 0], help="x y")
    flag("--calibrate", nargs="?", const="", metavar="PNG", help="show what is read")

    flag("--channels", type=number(int, 2), default=32, help="width of the trunk")
    flag("--learning-rate", type=number(float, 1e-12), default=1.5e-3, help="at first")
    flag("--buffer-size", type=count, default=75_000, help="steps, of 10 kB each")
    flag("--batch-size", type=count, default=32, help="steps in an update")
    flag("--gamma", type=share, default=0.95, help="discount")
    flag("--n-step", type=count, default=3, help="rewards in a target")
    flag("--mirror", type=share, default=0.5, help="share of a batch that is flipped")
    flag("--tau", type=number(float, 1e-6, 1), default=0.02, help="the target's step")
    flag("--end-e", type=share, default=0.05, help="last share of random choices")
    flag("--learning-starts", type=number(int, 0), default=1500, help="after these steps")
    flag("--train-frequency", type=count, default=2, help="steps for each update")
    return complete(parse_run(parser, argv, task=task_name))


class QNetwork(nn.Module):
    """(batch, STACK, 3, *CROP) to (batch, choices) for each branch."""

    def __init__(self, branches: list[int], channels: int) -> None:
        super().__init__()
        self.shrink = nn.Sequential(
            nn.Conv2d(STACK + 2, channels // 2, 3, stride=3),
            nn.MaxPool2d((3, 1), ceil_mode=True),
            nn.ReLU(),  # the next kernel spans both fighters
            nn.Conv2d(channels // 2, channels, (3, 9), stride=(1, 2), padding=(1, 4)),
        )
        dilated = nn.Conv2d(channels, channels, 3, padding="same", dilation=(1, 2))
        self.residual = nn.Sequential(nn.ReLU(), dilated)
        # Most features count where they are strongest, wherever that is.
        self.widths = [2 * channels, math.ceil(channels / 4)]
        self.features = nn.Sequential(nn.ReLU(), nn.Conv2d(channels, sum(self.widths), 1))
        places = self.shrink(torch.zeros(1, STACK + 2, *CROP))[0, 0].numel()
        inputs, hidden = self.widths[0] + self.widths[1] * places, 8 * channels
        self.dense = nn.Sequential(nn.Linear(inputs, hidden), nn.LayerNorm(hidden), nn.ReLU())
        self.value = nn.Linear(hidden, 1)
        self.advantages = nn.ModuleList(nn.Linear(hidden, n) for n in branches)
        for head in (self.value, *self.advantages):
            nn.init.zeros_(head.weight)  # or the trunk learns to hush them
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, frames: Tensor) -> list[Tensor]:
        # Green is enough to show earlier motion.
        planes = [*frames[:, :-1, 1].unbind(1), *frames[:, -1].unbind(1)]
        x = self.shrink(torch.stack(planes, dim=3).permute(0, 3, 1, 2).float().div_(12))
        anywhere, local = self.features(x + self.residual(x)).split(self.widths, dim=1)
        strongest = F.adaptive_max_pool2d(anywhere, 1)
        x = self.dense(torch.cat([strongest.flatten(1), local.flatten(1)], dim=1))
        value, advantages = self.value(x), [head(x) for head in self.advantages]
        return [value + each - each.mean(dim=1, keepdim=True) for each in advantages]


class Agent(nn.Module):
    """Shows the network only how frames differ from the scenery."""

    def __init__(self, controls: list, channels: int) -> None:
        super().__init__()
        self.controls, self.branches = controls, [*map(len, controls)]
        self.network = QNetwork(self.branches, channels).eval()
        self.scenery = nn.Buffer(torch.zeros(3, HEIGHT, WIDTH, dtype=torch.uint8))

    def see(self, stacks: Any, shift: int = 0) -> Tensor:
        scenery, crops = self.scenery.cpu().numpy() // 2, []
        corners = SHIFT + np.random.randint(-shift, shift + 1, (len(stacks), 2))
        for stack, (top, left) in zip(stacks, corners, strict=True):
            foreground = (stack // 2 - scenery).view(np.int8)
            crops.append(foreground[..., top : top + CROP[0], left : left + CROP[1]])
        return torch.as_tensor(np.stack(crops), device=self.scenery.device)

    @torch.no_grad()
    def act(self, obs: np.ndarray, epsilon: float = 0, noise: float = 0) -> tuple:
        values = self.network(self.see([obs]))
        best = [int((q + noise * torch.randn_like(q)).argmax()) for q in values]
        explores = np.random.random(len(best)) < epsilon  # each branch on its own
        return tuple(np.where(explores, np.random.randint(self.branches), best).tolist())

    def probe(self) -> Tensor:
        """Tells an edited copy from the script of a stored run."""
        ramps = np.arange(STACK * 43200).reshape(STACK, 90, 160, 3) // 7
        obs = np.stack([*map(observe, ramps.astype(np.uint8))])
        values = torch.cat(self.network(self.see([obs])), dim=1)[0]
        return torch.tensor([*values.tolist(), *str(self.controls).encode()])


def action_value(values: list[Tensor], action: Tensor) -> Tensor:
    return torch.cat([q.gather(1, action[:, [k]]) for k, q in enumerate(values)], 1).mean(1)


@torch.no_grad()
def td_target(batch: Namespace, online: nn.Module, target: nn.Module) -> Tensor:
    values = target(batch.next_obs)
    best = torch.stack([q.argmax(dim=1) for q in values], dim=1)
    return batch.reward + batch.discount * action_value(values, best)


def update(batch: Namespace, online: Any, target: Any, optimizer: Any, tau: float) -> dict:
    values = online.train()(batch.obs)  # Dropout works only here
    q, goal = action_value(values, batch.action), td_target(batch, online.eval(), target)
    # Targets hold an earlier, worse player's actions: trust good news more.
    errors = goal - q.detach()
    weight = batch.weight * (1 + 0.3 * errors.sign())
    loss = td_loss = (weight * F.smooth_l1_loss(q, goal, reduction="none")).mean()
    if batch.copied.any():  # imitate the player
        for branch, choice in zip(values, batch.action[batch.copied].T, strict=True):
            loss = loss + 0.05 * F.cross_entropy(branch[batch.copied] / 0.1, choice)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    latest = online.state_dict()
    for name, old in target.state_dict().items():
        old.copy_(old.lerp(latest[name], tau) if old.is_floating_point() else latest[name])
    return {"td_loss": td_loss.detach(), "q_values": q.detach(), "errors": errors}


class Muon(torch.optim.AdamW):
    """Steps a convolution equally in every direction."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in (x for x in group["params"] if x.ndim == 4 and x.grad is not None):
            fresh = {"step": 0, "momentum": torch.zeros_like(weight)}
            x = self.state.setdefault(weight, fresh)["momentum"].lerp_(weight.grad, 0.1)
            x = x.flatten(1) / (x.norm() + 1e-12)
            for _ in range(5):  # Newton-Schulz steps
                square = x @ x.T
                x = 3.4445 * x + (2.0315 * square @ square - 4.775 * square) @ x
            change = 0.6 * max(x.shape) ** 0.5 * x.view(weight.shape)
            weight.sub_(change + group["weight_decay"] * weight, alpha=group["lr"])
            weight.grad = None  # AdamW does the rest
        super().step()


Fight = namedtuple("Fight", "frames buttons rewards terminated won recorded task")
Step = namedtuple("Step", "obs next_obs action mirrored reward discount copied")


class ReplayBuffer:
    """The latest steps, and all the recorded ones."""

    def __init__(self, args: Namespace, controls: list) -> None:
        self.args, self.controls, self.due = args, controls, 0.0  # in updates
        self.steps, self.lessons = list[Step](), list[Step]()
        self.priorities, self.drawn = np.zeros(0), np.zeros(0, int)

    def nearest(self, buttons: str) -> list[int]:
        """The action with the most of these buttons, and no others."""
        action = []
        for choices in self.controls:
            fits = [x for x in choices if set(x.split()) <= set(buttons.split())]
            action.append(choices.index(max(fits, key=len)))
        return action

    def add(self, fight: Fight) -> None:
        args, length, swap = self.args, len(fight.rewards), {"left": "right", "right": "left"}
        frames = fight.frames[np.arange(1 - STACK, length + 1).clip(0)]
        rewards = np.sign(fight.rewards) * np.abs(fight.rewards) ** 0.5  # evened out
        for now, buttons in enumerate(fight.buttons):
            then = min(now + args.n_step, length)
            stacks = frames[now : now + STACK], frames[then : then + STACK]
            twin = re.sub("left|right", lambda side: swap[side[0]], buttons)
            reward = rewards[now:then] @ args.gamma ** np.arange(then - now)
            discount = 0 if fight.terminated and then == length else args.gamma ** (then - now)
            actions = self.nearest(buttons), self.nearest(twin)
            copied = fight.recorded and rewards[now : now + 8].min() >= 0  # no wound
            step = Step(*stacks, *actions, np.float32(reward), np.float32(discount), copied)
            (self.lessons if fight.recorded else self.steps).append(step)
        fresh = np.ones(len(self.steps) - len(self.priorities))  # drawn soon
        self.priorities = np.append(self.priorities, fresh)[-args.buffer_size :]
        del self.steps[: -args.buffer_size]
        self.due += length / args.train_frequency

    def sample(self, agent: Agent, progress: float) -> Namespace:
        """A third is recorded. Weights undo the priorities' bias."""
        weight = np.ones(size := self.args.batch_size, np.float32)
        if self.steps:
            count = size - size // 3 if self.lessons else size
            odds = self.priorities / self.priorities.sum()
            self.drawn = np.random.choice(len(odds), count, p=odds)
            weight[:count] = odds[self.drawn] ** -((1 + progress) / 2)
            weight[:count] /= weight[:count].mean()
        steps = [self.steps[row] for row in self.drawn]
        steps += random.choices(self.lessons, k=size - len(steps))
        obs, next_obs, *rest = zip(*steps, strict=True)
        batch = Namespace(obs=agent.see(obs, SHIFT), next_obs=agent.see(next_obs, SHIFT))
        for name, field in zip([*Step._fields[2:], "weight"], [*rest, weight], strict=True):
            setattr(batch, name, torch.as_tensor(np.array(field), device=batch.obs.device))
        flip = torch.rand(size) < self.args.mirror
        for frames in batch.obs, batch.next_obs:
            frames[flip] = frames[flip].flip(-1)
        batch.action[flip] = batch.mirrored[flip]
        return batch

    def prioritise(self, errors: Tensor) -> None:
        sizes = errors[: len(self.drawn)].abs().cpu().numpy()
        self.priorities[self.drawn] = (sizes + 1e-4) ** 0.7


def train(args: Namespace, env: Any) -> dict:
    # The target network plays: it is steadier than the online one.
    player = Agent(env.controls, args.channels).to(args.device)
    online, best = copy.deepcopy(player.network), Agent(env.controls, args.channels)
    optimizer = Muon(online.parameters(), args.learning_rate, weight_decay=0.05, fused=True)
    replay, losses = ReplayBuffer(args, env.controls), dict[str, Any]()
    state = Namespace(steps=0, updates=0, progress=0.0, epsilon=1.0, best_return=0.0)
    state.paid = args.learning_starts / args.train_frequency  # in updates
    parts = {"online": online, "player": player, "policy": best}
    about = {"shape": (env.controls, args.channels)}
    run = Run(args, state, parts | {type(optimizer).__name__: optimizer}, about)
    for path in gather_fights(args):
        replay.add(load_fight(path, args))
    if state.updates:  # files may have been deleted
        state.paid = min(state.paid, replay.due)
    elif args.fights:  # in place of random play
        state.paid, state.epsilon = 0, args.end_e

    with run.training(args.total_timesteps):
        while state.paid < replay.due or budget_spent(run) < 1 or not run.rows:
            run.tick()
            # Act, and remember. Every fifth fight is greedy.
            explores = len(run.rows) % 5 < 4
            epsilon, noise = explores * state.epsilon, explores * 0.02 * (1 - state.progress)
            policy = partial(player.act, epsilon=epsilon, noise=noise)
            limit = min(MAX_FIGHT_STEPS, args.total_timesteps - state.steps)
            began = time.monotonic()
            if state.paid >= replay.due and (fight := play(env, policy, limit)):
                save_fight(args.folder / "fights", fight)
                replay.add(fight)
                state.steps += len(fight.rewards)
                run.log(describe(fight, run) | losses | {"epsilon": epsilon})
                run.bar.total = round(state.steps / budget_spent(run))  # --hours may end it
            elif state.paid >= replay.due:  # a pause spends no --hours
                run.began["train_seconds"] += time.monotonic() - began

            # A larger budget does not turn the schedules back.
            state.progress = max(state.progress, min(budget_spent(run), 1))
            state.epsilon = max(min(state.epsilon, 1 - state.progress / 0.1), args.end_e)
            decay = min(max((1 - state.progress) / 0.4, 0.1), 1)
            optimizer.param_groups[0]["lr"] = args.learning_rate * decay

            # Learn, while the knight is in the hall.
            for _ in progress_bar(range(math.ceil(replay.due - state.paid)), delay=60):
                run.tick()
                if state.updates == 0:  # a median frame has no fighters
                    seen = [x.obs[-1] for x in random.choices(replay.lessons + replay.steps, k=300)]
                    player.scenery[:] = torch.tensor(np.median(seen, axis=0))
                batch = replay.sample(player, state.progress)
                losses = update(batch, online, player.network, optimizer, args.tau)
                replay.prioritise(losses.pop("errors"))
                state.updates, state.paid = state.updates + 1, state.paid + 1

            # Check: keep the best of any 30 fights.
            returns = [row["episodic_return"] for row in run.rows if "won" in row][-30:]
            if (score := np.mean(returns or 0)) >= state.best_return or len(run.rows) <= 30:
                best.load_state_dict(player.state_dict())
                state.best_return = score

    totals = {"steps": state.steps, "updates": state.updates, **run.clock()}
    return {"best_training_return": state.best_return, **totals}


def budget_spent(run: "Run") -> float:
    time_spent = run.clock()["train_seconds"] / 3600 / (run.args.hours or math.inf)
    return max(run.state.steps / run.args.total_timesteps, time_spent)


def describe(fight: Fight, run: "Run") -> dict:
    row: dict = {"episodic_length": len(fight.rewards)}
    if fight.terminated or budget_spent(run) < 1:  # or it was cut short
        row = {"episodic_return": fight.rewards.sum(), "won": fight.won} | row
    greedy = [each["won"] for each in [*run.rows, row][4::5] if "won" in each]
    return {"greedy_win_rate": greedy[-10:]} | row


class Referee:
    """Turns HUD readings into rewards and an outcome."""

    WORST_BLOW, LOW_BAR = 2, 0.25  # in masks; as a share of the bar

    def __init__(self, masks: int) -> None:
        self.masks, self.boss, self.quiet_steps = masks, 1.0, 0
        self.recent = deque([Hud(masks, None)] * 3, maxlen=3)

    def reward(self, dealt: float, taken: int, ending: int = 0) -> float:
        return 25 * dealt - 2 * taken + ending

    def judge(self, hud: "Hud") -> float:
        """Health falls if two readings agree, and rises if three do."""
        self.recent.append(hud)
        counts, bars = zip(*self.recent, strict=True)
        if self.boss < self.LOW_BAR and all(x and x > self.boss + 0.5 for x in bars):
            self.boss = 1.0  # the next phase has a new bar
        likely = [bar for bar in bars if bar and bar > self.boss - 0.5]
        boss = min(self.boss, max(likely[-2:])) if len(likely) > 1 else self.boss
        lost = self.masks - max(counts[-2:])
        dealt, taken = self.boss - boss, lost if 0 < lost <= self.WORST_BLOW else 0
        self.masks, self.boss = max(self.masks - taken, min(counts)), boss
        self.quiet_steps = 0 if dealt or taken else self.quiet_steps + 1
        if self.quiet_steps * STEP_SECONDS > 60:
            raise BrokenFight("nobody was hit for a minute")
        return self.reward(dealt, taken)

    def verdict(self, masks_went_first: bool) -> tuple[float, bool]:
        """After the change of scene: the last reward, and who won."""
        if masks_went_first and self.recent[-1].masks <= self.WORST_BLOW:
            return self.reward(0, self.masks, ending=-1), False
        if self.boss < self.LOW_BAR and self.recent[-1].boss is None:
            return self.reward(self.boss, 0, ending=1), True
        raise BrokenFight("it ended while both fighters had health")


class BossFight:
    """Starts fights in a `Window` or an `Arena`, and keeps score."""

    reward_delay = 1  # step, for the referee's second reading

    def __init__(self, game: Any, args: Namespace) -> None:
        self.game, self.args, self.bar_seen = game, args, args.practice
        self.controls = [MOVES, ACTS[args.actions]]
        self.fights, self.failures, self.trouble = 0, 0, ""

    def look(self, slots: int = 0) -> "Hud":
        self.frame = self.game.grab()
        return read_hud(self.frame, slots or self.args.masks, self.args.hud_offset)

    def hold(self, buttons: set[str], seconds: float = 0) -> None:
        self.game.hold(buttons)
        self.game.wait(seconds)

    def expect(self, shows: Callable, seconds: float, what: str, tap: str = "") -> None:
        """Tap once a second, until two looks in a row show something."""
        streak = 0
        for look in range(round(seconds / 0.09)):
            self.frame = self.game.grab()
            if (streak := streak + 1 if shows(self.frame) else 0) == 2:
                return
            self.hold({tap} if tap and look % 11 == 2 and not streak else set(), 0.09)
        raise BrokenFight(f"waited {seconds} s for {what}")

    def reset(self) -> np.ndarray:
        if self.fights >= 5 and not self.bar_seen:
            raise UsageError("no boss bar in 5 fights: install EnemyHPBar")
        # Up wakes the knight, opens the menu, and goes to its first line.
        self.expect(lambda frame: read_menu(frame) == 0, 180, "a statue's menu", "up")
        self.expect(shows_loading, 20, "the loading screen: see --keys", "jump")
        self.expect(lambda frame: not shows_loading(frame), 60, "loading to end")
        self.game.wait(2.25)  # until it can move
        masks = self.args.masks
        self.expect(lambda _: self.look(11).masks == masks, 1, f"--masks {masks}")
        self.referee, self.jump_steps, self.trouble = Referee(masks), 0, ""
        self.fights += 1
        return observe(self.frame)

    def press(self, action: tuple) -> str:
        move, act = MOVES[action[0]], self.controls[1][action[1]]
        kept, tapped = set(move.split()), set(act.split())
        if self.jump_steps or "long-jump" in tapped:  # for three steps
            self.jump_steps = (self.jump_steps + 1) % 3
            (kept if self.jump_steps else tapped).add("jump")
        self.hold(kept | (tapped - {"long-jump"}), PRESS_SECONDS)
        self.hold(kept, STEP_SECONDS - PRESS_SECONDS)
        return f"{move} {act}".strip()

    def outcome(self) -> tuple:
        """The next frame, the reward and, at the end, who won."""
        hud, seen = self.look(), observe(self.frame)
        if hud.masks and not shows_loading(self.frame):
            self.bar_seen |= self.referee.boss < 1
            return seen, self.referee.judge(hud), None
        # A death, a win, a menu or a flash? Let go, and see.
        blank, masks_went_first, white_looks, hud_looks = False, True, 0, 0
        for _ in range(40_000):
            hurt = self.referee.masks < self.args.masks
            if shows_loading(self.frame):
                white_looks, masks_went_first = white_looks + 1, blank
            elif not hud.masks:
                blank = True
            elif (hurt or white_looks > 2) and hud == (self.args.masks, None):
                # The hall heals. If unhurt, see that all stays calm.
                if hurt or (hud_looks := hud_looks + 1) > 100:
                    return seen, *self.referee.verdict(masks_went_first)
            elif (hud_looks := hud_looks + 1) > min(white_looks, 10):
                return observe(self.frame), 0.0, None
            self.hold(set(), 0.09)
            hud = self.look()
        raise BrokenFight("the masks were hidden for an hour")

    def drop(self, reason: Exception) -> None:
        """A wrong set-up ends the run, but bad luck does not."""
        self.hold(set(), 0.25)
        self.failures += not isinstance(reason, Paused)
        if self.failures >= (5 if self.fights else 1):
            Image.fromarray(self.frame).save(path := self.args.folder / "last_frame.png")
            raise UsageError(f"{reason}; see {path}, and try --calibrate")
        if self.trouble != str(reason):
            say(f"No fight: {reason}.")
        self.trouble = str(reason)


def play(env: Any, policy: Callable, limit: int = MAX_FIGHT_STEPS) -> Fight | None:
    """One fight, or None if it was disturbed."""
    buttons, rewards, won = list[str](), np.zeros(limit), None
    try:
        frames = [env.reset()] * STACK
        while won is None and len(buttons) < limit:
            buttons.append(env.press(policy(np.stack(frames[-STACK:]))))
            frame, reward, won = env.outcome()
            frames.append(frame)
            delay = env.reward_delay if won is None else 0
            rewards[max(len(buttons) - 1 - delay, 0)] += reward
    except BrokenFight as reason:
        return env.drop(reason)
    finally:
        env.hold(set())
    env.failures = 0
    arrays = np.stack(frames[STACK - 1 :]), np.array(buttons), rewards[: len(buttons)]
    return Fight(*arrays, won is not None, bool(won), False, task_name(env.args))


def evaluate(env: BossFight, policy: Callable, count: int) -> dict:
    scores, before = list[tuple](), env.fights
    while len(scores) < count:
        if fight := play(env, policy):
            scores.append((fight.won, fight.rewards.sum()))
    results = dict(zip(["win_rate", "eval_return"], np.mean(scores, 0), strict=True))
    return results | {"eval_episodes": count, "dropped_fights": env.fights - before - count}


# ==== Nothing below this line needs reading in order to change what is above it ====

SCRIPT, PACKAGES, SAVE_EVERY = "dqn_hollow_knight", ["torch", "numpy"], 120
OWN_FILES = ["fights", "policy.gif", "last_frame.png"]
CURVES = ["win_rate", "return", "loss", "q_values"]
SMOKE = {"practice": True, "total_timesteps": 400, "learning_starts": 100}
SMOKE |= {"eval_episodes": 2, "channels": 4, "batch_size": 8, "train_frequency": 4}
MAY_CHANGE = ["total_timesteps", "hours", "eval_episodes"]
MAY_CHANGE += ["window_title", "keys", "masks", "hud_offset"]
THIS_CALL = ["folder", "run_dir", "resume", "evaluate", "device", "render"]
FORMAT_VERSION = 2  # of this script's run folders
THIS_CALL += ["capture_video", "record", "fights", "calibrate"]


class BrokenFight(Exception):
    """Nothing may be learnt from this fight."""


class Paused(BrokenFight, OSError):
    """The game is out of reach for now."""


def task_name(args: Namespace) -> str:
    return "practice" if args.practice else "hollow-knight"


def complete(args: Namespace) -> Namespace:
    bind_keys(args.keys)
    args.total_timesteps = args.total_timesteps or (60_000 if args.practice else 200_000)
    args.eval_episodes = args.eval_episodes or (100 if args.practice else 10)
    is_fresh = not (args.fights or args.evaluate or args.resume)
    if is_fresh and args.total_timesteps <= args.learning_starts:
        raise UsageError("--total-timesteps must pass --learning-starts")
    if (args.render or args.capture_video) and not args.practice:
        raise UsageError("--render and --capture-video need --practice")
    for folder in args.fights:
        if not [load_fight(path, args).won for path in folder.rglob("*.npz")]:
            raise UsageError(f"{folder} holds no fights")
    return args


def load_policy(run_dir: str | Path, controls: Any = None) -> Callable:
    """From frames (STACK, 3, HEIGHT, WIDTH) to (move, act)."""
    trained_with, channels = load_file(path := Path(run_dir, "policy.pt"))["shape"]
    restore({"policy": (agent := Agent(controls or trained_with, channels))}, path)
    return agent.act


def save_fight(folder: Path, fight: Fight) -> None:
    with open(draft := folder / f"{time.time_ns()}.partial", "wb") as file:
        np.savez_compressed(file, **fight._asdict())
    draft.replace(draft.with_suffix(".npz"))


def load_fight(path: Path, args: Namespace) -> Fight:
    try:
        with np.load(path) as file:
            fight = Fight(*(file[name][()] for name in Fight._fields))
        (steps,) = fight.buttons.shape
        assert fight.frames.view(np.uint8).shape == (steps + 1, 3, HEIGHT, WIDTH)
        assert np.isfinite(fight.rewards).sum() == steps and fight.task == task_name(args)
    except Exception as error:
        raise UsageError(f"{path} is damaged, or differs in --practice") from error
    return fight


def gather_fights(args: Namespace) -> list[Path]:
    """The run's fights, with one copy of each of --fights."""
    (own := args.folder / "fights").mkdir(exist_ok=True)
    for path in [path for folder in args.fights for path in folder.rglob("*.npz")]:
        (draft := own / "copy.partial").write_bytes(content := path.read_bytes())
        name = path.stem.removeprefix("0-")[:19]  # its time
        draft.replace(own / f"0-{name}-{zlib.crc32(content)}.npz")
    return sorted(own.glob("*.npz"))


class Recorder(BossFight):
    """Presses nothing, notes the keys, and never gives up."""

    def record(self) -> None:
        self.down, self.steps, self.failures = set[str](), [set[str]()], -1
        if fight := play(self, lambda obs: ()):
            if "attack" not in (used := set().union(*self.steps)):
                return say("Not stored: no attack was seen. Check --keys.")
            buttons = np.array([" ".join(sorted(step)) for step in self.steps[1:]])
            save_fight(self.args.folder, fight._replace(buttons=buttons, recorded=True))
            say(f"Stored a {'win' if fight.won else 'loss'}, with", *sorted(used))

    def hold(self, buttons: set[str], seconds: float = 0) -> None:
        self.game.wait(seconds)

    def press(self, action: tuple) -> str:
        """The buttons that go down, and the direction at half time."""
        names = set()
        for look in range(11):
            self.game.wait(STEP_SECONDS / 11)
            before, self.down = self.down, self.game.pressed()
            names |= self.down - before
            if look == 5:
                sides = self.down & {"left", "right", "up", "down"}
        if "jump" in self.down - names:  # held for the whole step
            self.steps[-1] = self.steps[-1] - {"jump"} | {"long-jump"}
            names.add("long-jump")
        self.steps.append(sides | (names - {"left", "right"} if sides else names))
        return ""


# ---- The screen, as if it were 1280x720 ----

MASK_X, MASK_Y = 190.5 + 38.85 * np.arange(11), 69  # each mask's forehead
BAR_X, BAR_Y = np.arange(320, 960), 693
STOCK_RED = np.linspace((96, 0, 5), (54, 12, 28), len(BAR_X))
Hud = namedtuple("Hud", "masks boss")  # boss: a share, or None with no bar


def pixels(frame: np.ndarray, xs: Any, ys: Any) -> np.ndarray:
    """The colours on a grid of positions: (3, len(ys), len(xs))."""
    rows = ((np.ravel(ys) + 0.5) * frame.shape[0] / 720).astype(int)
    columns = ((np.ravel(xs) + 0.5) * frame.shape[1] / 1280).astype(int)
    return frame[rows].transpose(2, 0, 1).take(columns, axis=2).astype(np.float32)


def read_hud(frame: np.ndarray, total_masks: int, offset: Any = (0, 0)) -> Hud:
    """A full mask is bright, has little hue, and has dark eyes."""
    spread, xs, dy = np.arange(-3, 4), MASK_X[:total_masks, None] + offset[0], offset[1]
    foreheads = pixels(frame, xs + spread, MASK_Y + spread + dy)
    colour = foreheads.reshape(3, 7, total_masks, 7).mean(axis=(1, 3))
    eyes = pixels(frame, xs + np.arange(-12, 13), 78 + dy)
    black = eyes.reshape(3, total_masks, -1).min(axis=(0, 2))
    paleness = colour.min(axis=0) - np.ptp(colour, axis=0)
    full = paleness > np.maximum(100, black + 0.28 * (255 - black))
    return Hud(int(full.cumprod().sum()), read_bar(frame))


def read_bar(frame: np.ndarray) -> float | None:
    rows = pixels(frame, BAR_X, BAR_Y + np.array([0, -10, -3, 2]))
    brightest, white = rows[:, 0].max(axis=0), rows.min(axis=0) > 200
    # The stock skin is red, then dim. A red floor is red above it too.
    red, red_above = np.abs(rows[:, :2] - STOCK_RED.T[:, None]).max(axis=0) < 11
    filled = filled_columns(red, ~red & (brightest < 140))
    if filled and red_above[:filled].mean() < 0.5:
        return filled / len(BAR_X)
    # The other is black, then a white box up to its end.
    filled = filled_columns(brightest < 30, white[0])
    box = (white[2] & white[3] & ~white[1])[filled:-4]
    return filled / len(BAR_X) if filled and box.sum() > 0.9 * len(box) else None


def filled_columns(full: np.ndarray, empty: np.ndarray) -> int:
    """Where a line turns from full to empty; 0 if it is no such line."""
    edge = int(np.cumsum(full.astype(int) - empty).argmax()) + 1
    left, right = full[:edge].sum(), (full | empty)[edge:].sum()
    return edge if left >= max(2, edge / 2) and left + right >= 0.95 * len(full) else 0


def read_menu(frame: np.ndarray) -> int | None:
    """The line of the difficulty menu, known by its two scrolls."""
    grey = pixels(frame, range(740, 1146, 2), range(130, 568, 2)).min(axis=0)
    white, black = grey > 170, grey < 60
    for scroll in np.s_[:20, :85], np.s_[-20:, :85]:
        if not 0.08 < white[scroll].mean() < 0.4 or black[scroll].mean() < 0.5:
            return None
    arrows = [white[y : y + 20, 180:].mean() > 0.03 for y in (89, 126, 163)]
    is_clear = black[82:190, 100:180].mean() >= 0.8 and not read_bar(frame)
    return int(np.argmax(arrows)) if is_clear else None


def shows_loading(frame: np.ndarray) -> bool:
    return (pixels(frame, range(0, 1280, 40), range(0, 720, 40)) > 150).mean() > 0.9


def observe(frame: np.ndarray) -> np.ndarray:
    """An RGB frame of any size as (3, HEIGHT, WIDTH) uint8."""
    stride = max(frame.shape[0] // (3 * HEIGHT), 1)
    picture = Image.fromarray(frame[::stride, ::stride])
    small = picture.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR, reducing_gap=1)
    return np.asarray(small).transpose(2, 0, 1)


def calibrate(args: Namespace) -> None:
    if Path(args.calibrate).name == "calibration.png":
        raise UsageError("rename calibration.png, which is the output")
    if args.calibrate:
        frame = np.asarray(Image.open(args.calibrate).convert("RGB"))
        frame = frame[-round(frame.shape[1] * 9 / 16) :]  # no title bar
    else:
        say("Click on the game within 5 s.")
        time.sleep(5)
        frame = open_game(args).grab()
    hud, (dx, dy) = read_hud(frame, 11, args.hud_offset), args.hud_offset
    pen = ImageDraw.Draw(picture := Image.fromarray(frame).resize((1280, 720)))
    for slot, x in enumerate(MASK_X[: args.masks] + dx):
        pen.circle((x, MASK_Y + dy), 4, "lime" if slot < hud.masks else "red")
    picture.save("calibration.png")
    say(f"Masks: {hud.masks} of {args.masks}. Boss bar: {hud.boss}. See calibration.png")


# ---- The real game ----

# pydirectinput's names for the keys, and X11's numbers.
KEYSYMS = {key: ord(key) for key in "abcdefghijklmnopqrstuvwxyz0123456789,./;'"}
KEYSYMS |= {"left": 0xFF51, "up": 0xFF52, "right": 0xFF53, "down": 0xFF54, "space": 32}
KEYSYMS |= {"tab": 0xFF09, "enter": 0xFF0D, "shift": 0xFFE1, "ctrl": 0xFFE3, "alt": 0xFFE9}


def bind_keys(changes: list[str]) -> dict:
    keys = KEYS | dict(change.partition("=")[::2] for change in changes)
    if len(keys) > len(KEYS) or len({*keys.values()} & {*KEYSYMS}) < len(keys):
        raise UsageError(f"--keys: each of {[*KEYS]} needs its own of {[*KEYSYMS]}")
    return keys


class X11Desktop:
    def __init__(self) -> None:
        if os.environ.get("WAYLAND_DISPLAY") or not os.environ.get("DISPLAY"):
            raise UsageError("the game needs Windows or X11: try --practice")
        from Xlib import display, error

        self.display, self.gone = display.Display(), error.XError
        self.root = self.display.screen().root

    def focused_area(self, title: str) -> tuple | None:
        window = self.display.get_input_focus().focus
        with suppress(self.gone):  # any window may close
            while not isinstance(window, int):  # it may be on a child
                name = window.get_full_property(self.display.get_atom("_NET_WM_NAME"), 0)
                if name and name.value == title.encode():
                    size, at = window.get_geometry(), self.root.translate_coords(window, 0, 0)
                    return at.x, at.y, size.width, size.height
                window = window.query_tree().parent
        return None

    def pointer(self) -> tuple:
        return (at := self.root.query_pointer()).root_x, at.root_y

    def press(self, key: str, down: bool) -> None:
        code = self.display.keysym_to_keycode(KEYSYMS[key])
        self.display.xtest_fake_input(2 if down else 3, code)
        self.display.sync()

    def is_down(self, key: str) -> int:
        byte, bit = divmod(self.display.keysym_to_keycode(KEYSYMS[key]), 8)
        return self.display.query_keymap()[byte] >> bit & 1


class WindowsDesktop:
    def __init__(self) -> None:
        import pydirectinput as keys

        keys.PAUSE, keys.FAILSAFE = 0, False  # slow; keeps keys down
        self.keys, self.pointer = keys, keys.position
        self.user32 = ctypes.windll.user32  # type: ignore[attr-defined]

    def focused_area(self, title: str) -> tuple | None:
        window, name = self.user32.GetForegroundWindow(), ctypes.create_unicode_buffer(256)
        self.user32.GetWindowTextW(window, name, len(name))
        self.user32.GetClientRect(window, area := (ctypes.c_long * 4)())
        self.user32.ClientToScreen(window, area)  # moves only the corner
        return tuple(area) if name.value == title else None

    def press(self, key: str, down: bool) -> None:
        (self.keys.keyDown if down else self.keys.keyUp)(key)

    def is_down(self, key: str) -> int:
        code = self.user32.MapVirtualKeyW(self.keys.KEYBOARD_MAPPING[key], 1)
        arrows = {"left": 37, "up": 38, "right": 39, "down": 40}  # not the keypad's
        return self.user32.GetAsyncKeyState(arrows.get(key, code)) & 0x8000


class Window:
    """Capture and keys, only while the game has the focus."""

    def __init__(self, title: str, keys: dict) -> None:
        self.desktop = WindowsDesktop() if sys.platform == "win32" else X11Desktop()
        self.screen = mss.MSS()  # this undoes Windows' scaling
        self.title, self.keys, self.held, self.due = title, keys, set[str](), 0.0

    def area(self) -> tuple:
        left, top, width, height = self.desktop.focused_area(self.title) or (0,) * 4
        if abs(9 * width - 16 * height) >= 0.16 * height:  # such as its folder
            raise Paused(f"click on a 16:9 window called {self.title}")
        if self.desktop.pointer() == (0, 0):  # the fail-safe corner
            raise SystemExit(130)
        return left, top, left + width, top + height

    def grab(self) -> np.ndarray:
        try:
            return np.asarray(self.screen.grab(self.area()))[..., 2::-1]  # from BGRA
        except mss.ScreenShotError as error:
            with suppress(mss.ScreenShotError), self.screen:  # it may be dead
                self.screen = mss.MSS()
            raise Paused("the capture failed; is the window off the screen?") from error

    def hold(self, buttons: set[str]) -> None:
        if buttons:
            self.area()
        elif isinstance(sys.exception(), SystemExit):  # a signal may jam it
            self.desktop = type(self.desktop)()
        changes, self.held = self.held ^ buttons, self.held | buttons
        for button in sorted(changes, reverse=True):  # "up" goes before "attack"
            self.desktop.press(self.keys[button], button in buttons)
        self.held = buttons

    def pressed(self) -> set[str]:
        self.area()
        return {button for button, key in self.keys.items() if self.desktop.is_down(key)}

    def wait(self, seconds: float) -> None:
        now = time.perf_counter()  # keep the beat, unless it stalled
        self.due = (self.due if now - self.due < 0.04 else now) + seconds
        time.sleep(max(self.due - now, 0))


# ---- The practice arena; y is above the floor ----

TICK, FLOOR, WALLS, GRAVITY, ZOOM = 0.015, 620, (100, 1180), 2400, 0.3
WHITE, BLACK, BOSS_HEALTH = (240, 240, 245), (10, 10, 15), 42
POSES = {  # width, height, colour; each warns of an attack
    "rest": (110, 120, (200, 110, 60)),
    "crouch": (150, 70, (255, 200, 70)),
    "rear": (80, 190, (240, 130, 210)),
    "swell": (140, 140, (120, 240, 230)),
    "slam": (230, 60, (240, 130, 210)),
}


class Body:
    def __init__(self, x: float, y: float, width: float, height: float, vx: float = 0) -> None:
        self.x, self.y, self.width, self.height, self.vx, self.vy = x, y, width, height, vx, 0.0

    def move(self) -> None:
        self.x = min(max(self.x + self.vx * TICK, WALLS[0]), WALLS[1])
        self.y = max(self.y + self.vy * TICK, 0)
        self.vy = self.vy - GRAVITY * TICK if self.y else 0

    def touches(self, other: "Body") -> bool:
        beside = abs(self.x - other.x) < (self.width + other.width) / 2
        return beside and -self.height < self.y - other.y < other.height


def ticks(seconds: float) -> range:
    return range(round(seconds / TICK))


class Duel:
    def __init__(self, rng: Any, masks: int) -> None:
        self.rng, self.masks, self.health, self.facing = rng, masks, BOSS_HEALTH, 1
        self.knight = Body(rng.uniform(200, 500), 0, 40, 70)
        self.boss, self.balls = Body(rng.uniform(800, 1100), 0, 110, 120), list[Body]()
        self.pose, self.script = "rest", self.run_boss()
        self.since = dict.fromkeys(["slash", "hit", "hurt"], math.inf)

    def tick(self, held: set[str], pressed: set[str]) -> None:
        self.since = {event: seconds + TICK for event, seconds in self.since.items()}
        knight, direction = self.knight, ("right" in held) - ("left" in held)
        self.facing, knight.vx = direction or self.facing, 350 * direction
        if "jump" in pressed and knight.y == 0:
            knight.vy = 1050
        if "jump" not in held:
            knight.vy = min(knight.vy, 200)
        knight.move()
        if "attack" in pressed and self.since["slash"] > 0.3:
            self.blade = Body(knight.x + self.facing * 75, knight.y + 15, 150, 40)
            self.since["slash"] = 0
            if self.blade.touches(self.boss):
                self.health, self.since["hit"] = self.health - 1, 0
        next(self.script)
        for body in self.boss, *self.balls:
            body.move()
        self.balls = [ball for ball in self.balls if ball.x not in WALLS]
        touched = any(map(knight.touches, [self.boss, *self.balls]))
        if touched and self.health and self.since["hurt"] > 1:
            self.masks, self.since["hurt"] = self.masks - 1, 0

    def show(self, pose: str, seconds: float) -> range:
        self.pose, self.boss.vx = pose, 0
        self.boss.width, self.boss.height, _ = POSES[pose]
        return ticks(seconds)

    def run_boss(self) -> Iterator:
        yield from self.show("rest", 0.25)
        while True:
            yield from self.show(["crouch", "rear", "swell"][self.rng.integers(3)], 0.6)
            gap = self.knight.x - self.boss.x
            if self.pose == "crouch":
                self.boss.vx = math.copysign(800, gap)
                yield from ticks((abs(gap) + 250) / 800)
            elif self.pose == "rear":
                self.boss.vx, self.boss.vy = gap / 0.9, GRAVITY * 0.9 / 2
                yield from ticks(0.9)
                yield from self.show("slam", 0.2)
            else:
                self.balls = [Body(self.boss.x, 0, 60, 60, math.copysign(600, gap))]
            yield from self.show("rest", self.rng.uniform(0.6, 1.0))


def paint(frame: np.ndarray, body: Body, colour: tuple, gaze: float = 0) -> None:
    rows, columns = round(body.height * ZOOM), round(body.width * ZOOM)
    y, x = np.ogrid[0.5:rows, 0.5:columns]
    y, x = np.nonzero((2 * y / rows - 1) ** 2 + (2 * x / columns - 1) ** 2 <= 1)
    top, left = (FLOOR - body.y - body.height) * ZOOM, (body.x - body.width / 2) * ZOOM
    frame[y + round(top), (x + round(left)).clip(0, len(frame[0]) - 1)] = colour
    if gaze:
        eye = body.x + math.copysign(body.width / 4, gaze), body.y + body.height * 2 / 3 - 10
        paint(frame, Body(*eye, 16, 20), BLACK)


@cache
def scenery(scene: str, masks: int, total_masks: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    blotches = Image.fromarray(rng.integers(25, 75, (9, 40), np.uint8)).resize((384, 216))
    rock = np.asarray(blotches) + rng.integers(12, size=(216, 384))
    frame = (rock[..., None] * [0.8, 1.0, 1.4]).astype(np.uint8)
    for x, y in rng.uniform((0, 140), (1280, 560), (30, 2)):
        paint(frame, Body(x, FLOOR - y - 7, 14, 14), (110, 140, 160))
    frame[round(FLOOR * ZOOM) :] //= 2
    frame //= 3 if scene == "menu" else 1
    for x, y, width in [(825, 464, 170), (825, 66, 170), (1122, 286, 28)] * (scene == "menu"):
        paint(frame, Body(x, y, width, 12), WHITE)  # two scrolls and an arrow
    for slot, x in enumerate(MASK_X[:total_masks]):
        paint(frame, Body(x, 532, 26, 30), WHITE if slot < masks else (28, 28, 50))
        paint(frame, Body(x, 536.5, 14, 7), BLACK)
    return np.full_like(frame, 235) if scene == "loading" else frame


class Arena:
    """Stands in for a `Window`."""

    def __init__(self, seed: Any, masks: int, spectator: Any = None) -> None:
        self.rng, self.masks, self.spectator = np.random.default_rng(seed), masks, spectator
        self.held, self.polled, self.ticks = set[str](), set[str](), 0
        self.scene, self.duel, self.script = "hall", Duel(self.rng, masks), self.run_scenes()

    def hold(self, buttons: set[str]) -> None:
        self.held = buttons

    def pressed(self) -> set[str]:
        return self.held

    def wait(self, seconds: float) -> None:
        for _ in ticks(seconds):
            next(self.script)
            self.polled, self.ticks = self.held, self.ticks + 1
            if self.spectator and self.ticks % 2:
                self.spectator(self)

    def run_scenes(self) -> Iterator:
        while True:
            for self.scene, button in [("hall", "up"), ("menu", "jump")]:
                yield from ticks(0.3)
                while button not in self.held - self.polled:
                    yield
            self.scene = "loading"
            yield from ticks(1)
            self.scene = "fight"
            yield from ticks(2.25)
            while self.duel.masks and self.duel.health:
                self.duel.tick(self.held, self.held - self.polled)
                yield
            self.duel.since = dict.fromkeys(self.duel.since, math.inf)
            yield from ticks(1.5)
            self.scene, self.duel = "loading", Duel(self.rng, self.masks)
            yield from ticks(0.5)

    def grab(self) -> np.ndarray:
        duel = self.duel
        frame = scenery(self.scene, duel.masks, self.masks).copy()
        if self.scene == "fight":
            self.paint_fight(frame, duel)
        if 0 < duel.health < BOSS_HEALTH:  # as in the game
            bar, filled = frame[206:212, 96:288], round(192 * duel.health / BOSS_HEALTH)
            bar //= 2
            bar[:, :filled] = STOCK_RED[np.arange(filled) * 10 // 3]
        return frame + (255 - frame) // 3 if duel.since["hurt"] < 0.06 else frame

    def paint_fight(self, frame: np.ndarray, duel: Duel) -> None:
        if duel.health:
            colour = WHITE if duel.since["hit"] < 0.06 else POSES[duel.pose][2]
            paint(frame, duel.boss, colour, gaze=duel.knight.x - duel.boss.x or 1)
        for ball in duel.balls:
            paint(frame, ball, POSES["swell"][2])
        if duel.since["slash"] < 0.2:
            paint(frame, duel.blade, (150, 170, 210))
        colour = (190, 170, 190) if duel.since["hurt"] < 1 else WHITE
        paint(frame, duel.knight, colour, gaze=duel.facing)


def open_viewer(args: Namespace) -> Callable:
    """Shows an arena at its true speed, and lets you play it."""
    import pygame

    screen, clock = pygame.display.set_mode((1152, 648)), pygame.time.Clock()
    names = {"enter": "return"} | {key: f"left {key}" for key in ("shift", "ctrl", "alt")}
    keys = {x: names.get(key, key) for x, key in bind_keys(args.keys).items()}

    def show(arena: Arena) -> None:
        if any(x.type == pygame.QUIT for x in pygame.event.get()):
            raise SystemExit(130)
        if args.record:
            down, code = pygame.key.get_pressed(), pygame.key.key_code
            arena.hold({x for x in keys if down[code(keys[x])]})
        picture = pygame.surfarray.make_surface(arena.grab().swapaxes(0, 1))
        screen.blit(pygame.transform.scale(picture, screen.get_size()))
        pygame.display.flip()
        clock.tick(1 / (2 * TICK))

    return show


def film(args: Namespace, policy: Callable) -> None:
    frames: list = []
    arena = Arena([args.seed, 2], args.masks, lambda x: frames.append(x.grab()))
    play(BossFight(arena, args), policy)
    first, *rest = map(Image.fromarray, frames[::2])
    first.save(args.folder / "policy.gif", save_all=True, append_images=rest, duration=60, loop=0)


def open_game(args: Namespace, stream: int = 0) -> Window | Arena:
    if not args.practice:
        return Window(args.window_title, bind_keys(args.keys))
    viewer = open_viewer(args) if args.render or args.record else None
    return Arena([args.seed, stream], args.masks, viewer)


# ---- The run folder: the same text in every trainer, from here to main ----

RUN_FILES = ["checkpoint.pt", "policy.pt", "config.json", "results.json", "script.py"]
RUN_FILES += ["metrics.csv", "curves.png"]
CLOCKS = {"train_seconds": time.perf_counter, "cpu_seconds": time.process_time}
FOLDERS = r'"(\w:)?(/|\\\\)([^"]*(/|\\\\))?'  # the folders of an absolute path, in JSON text
NO_MEMORY = "can't allocate|out of memory|too big|size calculation"  # as torch and NumPy put it
LARGEST_SEED = 2**31
STOP_SECONDS = 2  # how long a stop waits for the step to end
SIGNAL_STATUS = 128  # plus the signal's number, as shells report it
IN_NOTEBOOK = "__file__" not in globals()  # the text was pasted into a cell
linecache.checkcache()  # this holds the text of files and of cells, perhaps from before an edit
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
    flag("--seed", type=number(int, 0, LARGEST_SEED), default=1, help="seeds every random draw")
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


def refuse_links(folder: Path) -> None:
    """The RUN_FILES are replaced and never written through, but the script's own files may be."""
    for name in [*OWN_FILES, ".lock"]:
        for path in [folder / name, *folder.glob(f"{name}/*")]:
            if path.is_symlink():
                raise UsageError(f"{path} is a link, which may lead out of the run: remove it")


def saved_settings(typed: Namespace, folder: Path) -> Saved:
    """A run's flags. It may be someone else's, so nothing in it may say where to write."""
    refuse_links(folder)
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
            say("Stopped. To go on:", resume_command(self.args))
            self.stop_if_asked()  # the signal may have ended a worker, and so caused the error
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
            stack.enter_context(FileLock(folder / ".lock", timeout=0, fallback_to_soft=False))
        except Timeout:
            raise UsageError(f"another process is using {folder}") from None
        except OSError:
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
    torch.set_num_threads(1)  # the rest are the game's
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(args.seed)
    if args.calibrate is not None:
        return calibrate(args)
    if args.record:
        recorder, args.folder = Recorder(open_game(args, time.time_ns()), args), args.record
        args.folder.mkdir(parents=True, exist_ok=True)
        say("Up, then jump, starts a fight.", bind_keys(args.keys))
        while True:
            recorder.record()
    env = BossFight(open_game(args), args)
    with ExitStack() if args.evaluate else locked(args.folder):
        totals = {} if args.evaluate else train(args, env)
        policy = load_policy(args.folder, env.controls)
        env.game = open_game(args, stream=1) if args.practice else env.game
        results = evaluate(env, policy, args.eval_episodes) | totals
        if totals and not (args.folder / "results.json").exists():
            save_file(args.folder / "results.json", results)
    for name, value in results.items():
        say(f"{name:<20}{value:>12,.6g}")
    say(f"Run folder: {args.folder}")
    if args.capture_video:
        film(args, policy)


if __name__ == "__main__":
    main([] if IN_NOTEBOOK else None)
