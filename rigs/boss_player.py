"""A scripted player for the practice fight of dqn_hollow_knight.py, with a person's faults.

It sits at an arena as its spectator, and holds keys on a beat of its own, not the recorder's.
It knows where the fighters were 210 ms ago and which way it is walking, and guesses the rest.
On 15% of its steps it errs: on 10% it repeats its last choice, and on 5% it picks at random.
"""

import copy
from argparse import Namespace
from collections import deque

import numpy as np

import dqn_hollow_knight as hk

LOOK_SECONDS, LATE_LOOKS = 2 * hk.TICK, 7
BEAT, TAP, LONG_JUMP = 11, 8, 30  # in ticks


class Player:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.seen: deque[Namespace] = deque(maxlen=LATE_LOOKS + 1)
        self.move, self.act, self.pose = "", "", ""
        self.chose_at, self.jumped_at = 0, -LONG_JUMP

    def __call__(self, arena: hk.Arena) -> None:
        duel, now = arena.duel, arena.ticks
        bodies = [copy.copy(body) for body in (duel.knight, duel.boss, *duel.balls)]
        self.seen.append(Namespace(bodies=bodies, pose=duel.pose, facing=duel.facing))
        if arena.scene != "fight":  # it taps its way through the menu
            button = {0: "up", 10: "jump"}.get(now % 60 // 4)
            return arena.hold({button} if button else set())
        if now // BEAT > self.chose_at // BEAT:
            self.choose(now)
        held = set(self.move.split())
        if now - self.chose_at < TAP:
            held |= set(self.act.split()) - {"long-jump"}
        arena.hold(held | {"jump"} if now - self.jumped_at < LONG_JUMP else held)

    def choose(self, now: int) -> None:
        luck, plan = self.rng.random(), self.plan(self.seen[0])
        if luck < 0.05:
            self.move, self.act = self.rng.choice(hk.MOVES), self.rng.choice(hk.ACTS["basic"])
        elif luck >= 0.15:
            self.move, self.act = plan
        if "long-jump" in self.act and now - self.jumped_at > LONG_JUMP + 1:
            self.jumped_at = now
        self.chose_at = now

    def plan(self, past: Namespace) -> tuple[str, str]:
        (knight, boss, *balls), late = past.bodies, LATE_LOOKS * LOOK_SECONDS
        direction = (self.move == "right") - (self.move == "left")
        x = knight.x + direction * 350 * hk.STEP_SECONDS + knight.vx * (late - hk.STEP_SECONDS)
        has_lasted, self.pose = past.pose == self.pose, past.pose
        if boss.y > 0:  # it leaps: walk under it
            return "left" if boss.vx > 0 else "right", ""
        if any(each.vx and 0 < (x - each.x) / each.vx - late < 0.45 for each in (boss, *balls)):
            return "", "long-jump"
        is_winding_up = past.pose in ("crouch", "swell") and has_lasted and not boss.vx
        if is_winding_up and abs(boss.x - x) < 330:
            return "", "long-jump"
        gap = boss.x + boss.vx * late - x
        in_reach = 0 < gap * (direction or past.facing) < 190
        return "" if in_reach else "right" if gap > 0 else "left", "attack"
