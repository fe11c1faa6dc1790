"""A scripted player for the practice fight of dqn_hollow_knight.py, with a person's faults.

It sits at an arena as its spectator, and holds keys on a beat of its own, not the recorder's.
It knows where the fighters were 210 ms ago and which way it is walking, and guesses the rest.
On 15% of its steps it errs: on 10% it repeats its last choice, and on 5% it picks at random.
`LagPlayer` is for an arena whose keys act late. It plans better, so it is made to err more often.
"""

import copy
from argparse import Namespace
from collections import deque

import numpy as np

import dqn_hollow_knight as hk

LOOK_SECONDS, LATE_LOOKS = 2 * hk.TICK, 7
BEAT, TAP, LONG_JUMP = 11, 8, 30  # in ticks


class Player:
    ERRORS = 0.15  # a third of them are random choices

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
        if luck < self.ERRORS / 3:
            self.move, self.act = self.rng.choice(hk.MOVES), self.rng.choice(hk.ACTS["basic"])
        elif luck >= self.ERRORS:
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


class LagPlayer(Player):
    """It knows how late its keys act and how long each warning lasts, and plans for that moment."""

    ERRORS = 0.27  # at which it wins about half
    WARNING = 0.6  # seconds
    JUMP_LEAD = 0.5  # it jumps this many seconds before something would reach it
    SLAM_REACH = 135  # from where the boss lands to a knight that it hits
    NEAREST, FURTHEST = 100, 200  # the gaps at which it stands and slashes

    def __init__(self, seed: int, lag_ticks: int) -> None:
        super().__init__(seed)
        self.walked = deque([0], maxlen=2 * LATE_LOOKS + lag_ticks)  # since what it last saw
        self.ahead = (2 * LATE_LOOKS + lag_ticks) * hk.TICK
        self.facing = 1
        self.watched_pose, self.pose_seconds = "", 0.0
        self.landing = 0.0

    def __call__(self, arena: hk.Arena) -> None:
        super().__call__(arena)
        direction = ("right" in arena.pressed()) - ("left" in arena.pressed())
        self.walked += [direction] * 2  # a look is two ticks
        self.facing = direction or self.facing
        past = self.seen[0]
        is_same = past.pose == self.watched_pose and arena.scene == "fight"
        self.pose_seconds = self.pose_seconds + LOOK_SECONDS if is_same else 0
        self.watched_pose = past.pose

    def plan(self, past: Namespace) -> tuple[str, str]:
        knight, boss, *balls = past.bodies
        x = knight.x + sum(self.walked) * hk.WALK_SPEED * hk.TICK
        x = np.clip(x, hk.LEFT_WALL, hk.RIGHT_WALL)
        attacking_for = self.pose_seconds + self.ahead - self.WARNING  # below 0 until it attacks

        if past.pose == "rear" and attacking_for > 0:  # it leaps to where the knight then stood
            if not boss.y:
                self.landing = x if attacking_for < hk.STEP_SECONDS else self.landing
            if abs(x - self.landing) < self.SLAM_REACH + 20:
                wanted = np.sign(x - self.landing) or np.sign(x - boss.x)
                is_cornered = not hk.LEFT_WALL < self.landing + wanted * 160 < hk.RIGHT_WALL
                return "right" if (wanted > 0) != is_cornered else "left", ""
            return self.fight(self.landing - x, nearest=self.SLAM_REACH - 25)

        threats = [(each.x + each.vx * self.ahead, each.vx) for each in (boss, *balls) if each.vx]
        speed = {"crouch": hk.CHARGE_SPEED, "swell": hk.BALL_SPEED}.get(past.pose)
        if speed and not boss.vx:
            velocity = np.copysign(speed, x - boss.x)
            threats.append((boss.x + velocity * attacking_for, velocity))
        for place, velocity in threats:
            if 0 < (x - place) / velocity < self.JUMP_LEAD:
                return "", "long-jump"
        if boss.vx:  # it charges: wait and see where it stops
            return "", ""
        return self.fight(boss.x - x, self.NEAREST)

    def fight(self, gap: float, nearest: float) -> tuple[str, str]:
        """Get within reach, face the boss and slash."""
        towards, away = ("right", "left") if gap > 0 else ("left", "right")
        stride = hk.WALK_SPEED * hk.STEP_SECONDS
        is_facing = gap * self.facing > 0
        if abs(gap) < (nearest if is_facing else nearest + stride):  # turning round takes a step
            return away, ""
        return "" if is_facing and abs(gap) < self.FURTHEST else towards, "attack"
