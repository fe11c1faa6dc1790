"""A scripted player for the practice fight of dqn_hollow_knight.py, with a person's faults.

It sits at an arena as its spectator, and holds keys on a beat of its own, not the recorder's.
It knows where the fighters were 210 ms ago and which way it is walking, and guesses the rest.
On 15% of its steps it errs: on 10% it repeats its last choice, and on 5% it picks at random.
`LagPlayer` is for an arena whose keys act late. It plans better, so it is made to err more often.
"""

import copy
from collections import deque
from typing import NamedTuple

import numpy as np

import dqn_hollow_knight as hk

LOOK_TICKS = 2  # an arena calls its spectator this often
LOOK_SECONDS = LOOK_TICKS * hk.TICK
LATE_LOOKS = 7  # it acts on what it saw this many looks ago
BEAT = 11  # ticks from one choice to the next
TAP = 8  # ticks for which an act's buttons are down
LONG_JUMP = 30  # ticks for which a long jump's button is down
MENU_TICKS = 60  # outside a fight, it repeats its taps this often
MENU_TAPS = {"up": range(0, 4), "jump": range(40, 44)}  # the ticks of that cycle for each button

Choice = tuple[str, str]  # a move and an act


class Glimpse(NamedTuple):
    """The duel, as it was at one look."""

    knight: hk.Body
    boss: hk.Body
    balls: list[hk.Body]
    pose: str  # the boss's
    facing: int  # the knight's: 1 is right, and -1 left


class Player:
    """It dodges what it sees coming, and otherwise walks up to the boss and slashes."""

    ERRORS = 0.15  # a third of them are random choices
    JUMP_LEAD = 0.45  # it jumps this many seconds before something would reach it
    WARY_GAP = 330  # nearer than this, it jumps as soon as the boss winds up
    REACH = 190  # nearer than this, it stands and slashes

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.seen: deque[Glimpse] = deque(maxlen=LATE_LOOKS + 1)
        self.move = ""
        self.act = ""
        self.pose = ""  # the boss's, at the last plan
        self.chose_at = 0  # a tick
        self.jumped_at = -LONG_JUMP

    def __call__(self, arena: hk.Arena) -> None:
        """Look at the arena, choose anew if a beat has passed, and hold the buttons."""
        duel = arena.duel
        now = arena.ticks
        balls = [copy.copy(ball) for ball in duel.balls]
        glimpse = Glimpse(
            copy.copy(duel.knight), copy.copy(duel.boss), balls, duel.pose, duel.facing
        )
        self.seen.append(glimpse)
        if arena.scene != "fight":  # it taps its way through the menu
            arena.hold({button for button, ticks in MENU_TAPS.items() if now % MENU_TICKS in ticks})
            return
        if now // BEAT > self.chose_at // BEAT:
            self.choose(now)
        held = set(self.move.split())
        if now - self.chose_at < TAP:
            held |= set(self.act.split()) - {"long-jump"}
        if now - self.jumped_at < LONG_JUMP:
            held.add("jump")
        arena.hold(held)

    def choose(self, now: int) -> None:
        """Follow the plan, or err: pick at random, or keep the last choice."""
        luck = self.rng.random()
        plan = self.plan(self.seen[0])  # even if it errs, since planning updates what it remembers
        if luck < self.ERRORS / 3:
            self.move = self.rng.choice(hk.MOVES)
            self.act = self.rng.choice(hk.ACTS["basic"])
        elif luck >= self.ERRORS:
            self.move, self.act = plan
        if "long-jump" in self.act and now - self.jumped_at > LONG_JUMP + 1:
            self.jumped_at = now
        self.chose_at = now

    def plan(self, past: Glimpse) -> Choice:
        """What it means to do, given an old look at the duel."""
        boss = past.boss
        late = LATE_LOOKS * LOOK_SECONDS
        direction = (self.move == "right") - (self.move == "left")
        last_step = direction * hk.WALK_SPEED * hk.STEP_SECONDS
        before_that = past.knight.vx * (late - hk.STEP_SECONDS)
        x = past.knight.x + last_step + before_that  # where it thinks the knight is now
        has_lasted = past.pose == self.pose
        self.pose = past.pose

        if boss.y > 0:  # it leaps: walk under it
            return ("left" if boss.vx > 0 else "right"), ""
        for body in boss, *past.balls:
            if body.vx:
                arrives_in = (x - body.x) / body.vx - late
                if 0 < arrives_in < self.JUMP_LEAD:
                    return "", "long-jump"
        is_winding_up = past.pose in ("crouch", "swell") and has_lasted and not boss.vx
        if is_winding_up and abs(boss.x - x) < self.WARY_GAP:
            return "", "long-jump"

        gap = boss.x + boss.vx * late - x
        facing = direction or past.facing
        if 0 < gap * facing < self.REACH:
            return "", "attack"
        return ("right" if gap > 0 else "left"), "attack"


class LagPlayer(Player):
    """It knows how late its keys act and how long each warning lasts, and plans for that moment."""

    ERRORS = 0.27  # at which it wins about half
    WARNING = 0.6  # seconds
    JUMP_LEAD = 0.5
    SLAM_REACH = 135  # from where the boss lands to a knight that it hits
    SAFE_GAP = SLAM_REACH + 20  # it walks away from a landing place that is nearer than this,
    ESCAPE_ROOM = 160  # on a side where the wall is further than this from that place
    NEAREST_TO_SLAM = SLAM_REACH - 25  # NEAREST, while it waits for the boss to land
    NEAREST = 100  # it stands and slashes at gaps from this
    FURTHEST = 200  # to this

    def __init__(self, seed: int, lag_ticks: int) -> None:
        super().__init__(seed)
        blind_ticks = LOOK_TICKS * LATE_LOOKS + lag_ticks  # from what it sees to when its keys act
        self.walked = deque([0], maxlen=blind_ticks)  # its direction at each of them
        self.ahead = blind_ticks * hk.TICK
        self.facing = 1
        self.watched_pose = ""
        self.pose_seconds = 0.0  # for which it has seen that pose
        self.landing = 0.0  # where it expects a leap to end

    def __call__(self, arena: hk.Arena) -> None:
        """Play, and keep track of its own walking and of how long the boss's pose has lasted."""
        super().__call__(arena)
        direction = ("right" in arena.pressed()) - ("left" in arena.pressed())
        self.walked += [direction] * LOOK_TICKS
        self.facing = direction or self.facing
        past = self.seen[0]
        if past.pose == self.watched_pose and arena.scene == "fight":
            self.pose_seconds += LOOK_SECONDS
        else:
            self.pose_seconds = 0
        self.watched_pose = past.pose

    def plan(self, past: Glimpse) -> Choice:
        """What it means to do, for the duel as it will be when its keys act."""
        boss = past.boss
        x = past.knight.x + sum(self.walked) * hk.WALK_SPEED * hk.TICK
        x = np.clip(x, hk.LEFT_WALL, hk.RIGHT_WALL)
        attacking_for = self.pose_seconds + self.ahead - self.WARNING  # below 0 until it attacks

        if past.pose == "rear" and attacking_for > 0:
            if not boss.y and attacking_for < hk.STEP_SECONDS:
                self.landing = x  # it leaps to where the knight stands as the warning ends
            return self.meet_leap(x, boss)
        for place, velocity in self.threats(past, x, attacking_for):
            if 0 < (x - place) / velocity < self.JUMP_LEAD:
                return "", "long-jump"
        if boss.vx:  # it charges: wait and see where it stops
            return "", ""
        return self.fight(boss.x - x, self.NEAREST)

    def meet_leap(self, x: float, boss: hk.Body) -> Choice:
        """Get clear of where the boss will land, and then turn on that place."""
        if abs(x - self.landing) >= self.SAFE_GAP:
            return self.fight(self.landing - x, self.NEAREST_TO_SLAM)
        side = np.sign(x - self.landing) or np.sign(x - boss.x)
        refuge = self.landing + side * self.ESCAPE_ROOM
        goes_right = side > 0
        if not hk.LEFT_WALL < refuge < hk.RIGHT_WALL:  # it would be cornered there
            goes_right = not goes_right
        return ("right" if goes_right else "left"), ""

    def threats(self, past: Glimpse, x: float, attacking_for: float) -> list[tuple[float, float]]:
        """The place and velocity of all that will be moving when its keys act."""
        boss = past.boss
        threats = []
        for body in boss, *past.balls:
            if body.vx:
                threats.append((body.x + body.vx * self.ahead, body.vx))
        speed = {"crouch": hk.CHARGE_SPEED, "swell": hk.BALL_SPEED}.get(past.pose)
        if speed and not boss.vx:  # the attack that this pose announces
            velocity = np.copysign(speed, x - boss.x)
            threats.append((boss.x + velocity * attacking_for, velocity))
        return threats

    def fight(self, gap: float, nearest: float) -> Choice:
        """Get within reach, face the boss and slash."""
        towards = "right" if gap > 0 else "left"
        is_facing = gap * self.facing > 0
        if not is_facing:
            nearest += hk.WALK_SPEED * hk.STEP_SECONDS  # turning round takes a step
        if abs(gap) < nearest:
            return hk.MIRRORED[towards], ""
        if is_facing and abs(gap) < self.FURTHEST:
            return "", "attack"
        return towards, "attack"
