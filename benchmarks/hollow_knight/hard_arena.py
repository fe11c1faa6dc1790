"""The practice duel, with what the real game has and the practice fight lacks.

    python -m benchmarks.hollow_knight.hard_arena --seed 21 --total-timesteps 40000
    python -m benchmarks.hollow_knight.hard_arena --small --evaluate runs/NAME --render

It takes the script's flags, and does what the script would with --practice, but here:

- The boss and its ball have one colour in every pose: the hue of Hornet's cloak at the scenery's
  mean brightness, with a dark outline. Only the boss's shape announces an attack.
- The scenery has the brightness of three recorded fights of the real game, their contrast at each
  of four scales, and the tint of Hornet's arena.
- The camera follows the knight, and shakes after a wound and when the boss lands.
- Bright particles, up to the knight's width, drift over everything.
- Every key acts a step late.

With --small the duel is the same, but the boss is drawn as small as Hornet, who is 3 by 5 of the
agent's pixels. The knight already has the real one's size, and no longer shows which way it faces.
"""

import shlex
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from unittest import mock

import numpy as np
from PIL import Image

import dqn_hollow_knight as hk

BRIGHTNESS = 76  # the scenery's mean grey
CONTRAST = 40  # its deviation
TINT = (1.19, 0.93, 0.83)  # multiplies that grey, to give red, green and blue
GRAINS = {64: 51, 24: 11, 9: 17, 4: 19}  # the size of the scenery's blotches, and their strength
BOSS = (115, 58, 71)
BLADE = (150, 170, 210)
HURT_KNIGHT = (190, 170, 190)
PARTICLE = (235, 215, 200)
OUTLINE = 7  # like all lengths, in the pixels of a 720p frame
SCREEN = (hk.SCREEN_WIDTH, hk.SCREEN_HEIGHT)
FOLLOW = 0.3  # the camera goes this share of the knight's way,
FOLLOW_SECONDS = 0.3  # and takes about this long to catch up
SHAKE = 15  # the furthest that a shake moves it
SHAKE_SECONDS = 0.4  # after a wound
PARTICLES = 24
SMALLEST_PARTICLE = 12
LARGEST_PARTICLE = 40
DRIFT = 80  # pixels a second, at most
LAG = round(hk.STEP_SECONDS / hk.TICK)  # ticks
MARGIN = 60  # of scenery around the frame, in the arena's own pixels
MASK_ROWS = 30  # at the top of the frame, where the masks are left as they were drawn


@cache
def backdrop() -> np.ndarray:
    """The scenery, with its margin: blotches of several sizes, the same in every fight."""
    rng = np.random.default_rng(0)
    rows = hk.ARENA_HEIGHT + 2 * MARGIN
    columns = hk.ARENA_WIDTH + 2 * MARGIN
    grey = np.zeros((rows, columns))
    for grain, strength in GRAINS.items():
        noise = rng.normal(size=(rows // grain, columns // grain)).astype(np.float32)
        grey += strength * np.asarray(Image.fromarray(noise).resize((columns, rows)))
    seen = grey[MARGIN:-MARGIN, MARGIN:-MARGIN]
    grey = BRIGHTNESS + CONTRAST * (grey - seen.mean()) / seen.std()
    return (grey[..., None] * TINT).clip(0, 255).astype(np.uint8)


class HardArena(hk.Arena):
    """The same duel as in `Arena`, but harder to see, and with keys that act a step late."""

    boss_scale = (1.0, 1.0)  # of its width and height, and its ball's, as they are drawn
    shows_facing = True

    def __init__(self, seed: list[int], masks: int, spectator: hk.Spectator | None = None) -> None:
        super().__init__(seed, masks, spectator)
        self.chance = self.rng.spawn(1)[0]  # so that drawing changes no duel
        self.wanted: set[str] = set()  # the buttons that are down, which `held` follows late
        self.on_their_way = deque([self.wanted] * LAG)
        self.camera = 0.0  # how far it has moved to the right
        lowest = (0, 0, SMALLEST_PARTICLE)
        highest = (*SCREEN, LARGEST_PARTICLE)
        self.motes = self.chance.uniform(lowest, highest, (PARTICLES, 3))  # x, y, size
        self.drifts = self.chance.uniform(-DRIFT, DRIFT, (PARTICLES, 2))

    def hold(self, buttons: set[str]) -> None:
        """Have just these buttons down. The duel learns of it LAG ticks later."""
        self.wanted = buttons

    def pressed(self) -> set[str]:
        """The buttons that are down, whether or not they act yet."""
        return self.wanted

    def wait(self, seconds: float) -> None:
        """Let the game run, with the buttons of LAG ticks ago, and let the camera follow."""
        for _ in hk.ticks(seconds):
            self.on_their_way.append(self.wanted)
            self.held = self.on_their_way.popleft()
            super().wait(hk.TICK)
            aim = FOLLOW * (self.duel.knight.x - hk.SCREEN_WIDTH / 2)
            self.camera += (aim - self.camera) * hk.TICK / FOLLOW_SECONDS

    def paint_fight(self, frame: np.ndarray, duel: hk.Duel) -> None:
        """Draw the whole world, and put the camera's view of it in the frame."""
        world = backdrop().copy()
        floor = MARGIN + round(hk.FLOOR * hk.ZOOM)
        world[floor:] //= 2  # the ground is darker
        stage = world[MARGIN:, MARGIN:]  # a view of it, with the duel's own origin
        if duel.health > 0:
            colour = hk.WHITE if duel.since["hit"] < hk.BLINK_SECONDS else BOSS
            self.paint_enemy(stage, duel.boss, colour, gaze=duel.knight.x - duel.boss.x)
        for ball in duel.balls:
            self.paint_enemy(stage, ball, BOSS)
        if duel.since["slash"] < hk.BLADE_SECONDS:
            hk.paint(stage, duel.blade, BLADE)
        colour = HURT_KNIGHT if duel.since["hurt"] < hk.SAFE_SECONDS else hk.WHITE
        hk.paint(stage, duel.knight, colour, gaze=duel.facing if self.shows_facing else 0)
        self.paint_particles(stage)
        frame[MASK_ROWS:] = self.camera_view(world, duel)[MASK_ROWS:]

    def paint_enemy(
        self, stage: np.ndarray, body: hk.Body, colour: hk.Colour, gaze: float = 0
    ) -> None:
        """Draw the boss or a ball at this arena's scale, with a dark outline."""
        width, height = np.multiply((body.width, body.height), self.boss_scale)
        outline = hk.Body(body.x, body.y, width, height)
        inside = hk.Body(body.x, body.y + OUTLINE, width - 2 * OUTLINE, height - 2 * OUTLINE)
        hk.paint(stage, outline, hk.BLACK)
        hk.paint(stage, inside, colour, gaze)

    def paint_particles(self, stage: np.ndarray) -> None:
        """Draw each where it has drifted to. One that leaves the screen comes back opposite."""
        starts = self.motes[:, :2]
        sizes = self.motes[:, 2]
        places = (starts + self.drifts * self.ticks * hk.TICK) % SCREEN
        for (x, y), size in zip(places.tolist(), sizes.tolist(), strict=True):
            hk.paint(stage, hk.Body(x, hk.FLOOR - y - size / 2, size, size), PARTICLE)

    def camera_view(self, world: np.ndarray, duel: hk.Duel) -> np.ndarray:
        """The part of the world that is on screen, which shakes after a wound or a slam."""
        is_shaken = duel.since["hurt"] < SHAKE_SECONDS or duel.pose == "slam"
        dx, dy = self.chance.uniform(-SHAKE, SHAKE, 2) * is_shaken
        left = MARGIN + round((self.camera + dx) * hk.ZOOM)
        top = MARGIN + round(dy * hk.ZOOM)
        return world[top : top + hk.ARENA_HEIGHT, left : left + hk.ARENA_WIDTH]


class SmallArena(HardArena):
    """The hard arena, with a boss as small as Hornet and a knight that has no eye."""

    boss_scale = (0.46, 0.7)  # at rest, 51 by 84
    shows_facing = False


ARENAS = {"practice": hk.Arena, "hard": HardArena, "small": SmallArena}


def run_in(name: str, flags: Sequence[str]) -> None:
    """The script's `main`, in one of the ARENAS. A stored fight of another arena is refused."""

    def resume_command(args: Namespace) -> str:
        """The command that goes on with the run in this arena."""
        words = ["--resume", str(args.folder)]
        if name == "small":
            words.insert(0, "--small")
        return f"python -m benchmarks.hollow_knight.hard_arena {shlex.join(words)}"

    with ExitStack() as patches:
        if name != "practice":
            patches.enter_context(mock.patch.object(hk, "Arena", ARENAS[name]))
            patches.enter_context(mock.patch.object(hk, "task_name", return_value=name))
            patches.enter_context(mock.patch.object(hk, "resume_command", resume_command))
        hk.main(["--practice", *flags])


def main(flags: Sequence[str]) -> None:
    """Run in the hard arena, or with --small in the small one."""
    name = "small" if "--small" in flags else "hard"
    run_in(name, [flag for flag in flags if flag != "--small"])


if __name__ == "__main__":
    main(sys.argv[1:])
