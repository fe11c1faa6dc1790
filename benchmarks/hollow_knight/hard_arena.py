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

BRIGHTNESS, CONTRAST, TINT = 76, 40, (1.19, 0.93, 0.83)
GRAINS = {64: 51, 24: 11, 9: 17, 4: 19}  # the size of the scenery's blotches, and their strength
BOSS = (115, 58, 71)
OUTLINE = 7  # like all lengths, in the pixels of a 720p frame
FOLLOW, FOLLOW_SECONDS = 0.3, 0.3  # the camera goes this share of the knight's way, this smoothly
SHAKE, SHAKE_SECONDS = 15, 0.4
PARTICLES, DRIFT = 24, 80  # pixels a second, at most
LAG = round(hk.STEP_SECONDS / hk.TICK)  # ticks
MARGIN = 60  # of scenery around the frame, in the arena's own pixels


@cache
def backdrop() -> np.ndarray:
    rng, (rows, columns) = np.random.default_rng(0), (216 + 2 * MARGIN, 384 + 2 * MARGIN)
    grey = np.zeros((rows, columns))
    for grain, strength in GRAINS.items():
        noise = rng.normal(size=(rows // grain, columns // grain)).astype(np.float32)
        grey += strength * np.asarray(Image.fromarray(noise).resize((columns, rows)))
    seen = grey[MARGIN:-MARGIN, MARGIN:-MARGIN]
    grey = BRIGHTNESS + CONTRAST * (grey - seen.mean()) / seen.std()
    return (grey[..., None] * TINT).clip(0, 255).astype(np.uint8)


class HardArena(hk.Arena):
    boss_scale = (1.0, 1.0)  # of its width and height, and its ball's, as they are drawn
    shows_facing = True

    def __init__(self, seed: list[int], masks: int, spectator: hk.Spectator | None = None) -> None:
        super().__init__(seed, masks, spectator)
        self.chance = self.rng.spawn(1)[0]  # so that drawing changes no duel
        self.wanted: set[str] = set()
        self.on_their_way = deque([self.wanted] * LAG)
        self.camera = 0.0
        self.motes = self.chance.uniform((0, 0, 12), (1280, 720, 40), (PARTICLES, 3))  # x, y, size
        self.drifts = self.chance.uniform(-DRIFT, DRIFT, (PARTICLES, 2))

    def hold(self, buttons: set[str]) -> None:
        self.wanted = buttons

    def pressed(self) -> set[str]:
        return self.wanted

    def wait(self, seconds: float) -> None:
        for _ in hk.ticks(seconds):
            self.on_their_way.append(self.wanted)
            self.held = self.on_their_way.popleft()
            super().wait(hk.TICK)
            aim = FOLLOW * (self.duel.knight.x - 640)
            self.camera += (aim - self.camera) * hk.TICK / FOLLOW_SECONDS

    def paint_fight(self, frame: np.ndarray, duel: hk.Duel) -> None:
        world = backdrop().copy()
        stage = world[MARGIN:, MARGIN:]
        world[MARGIN + round(hk.FLOOR * hk.ZOOM) :] //= 2
        for body in [duel.boss] * (duel.health > 0) + duel.balls:
            is_boss = body is duel.boss
            width, height = np.multiply((body.width, body.height), self.boss_scale)
            outline = hk.Body(body.x, body.y, width, height)
            inside = hk.Body(body.x, body.y + OUTLINE, width - 2 * OUTLINE, height - 2 * OUTLINE)
            colour = hk.WHITE if is_boss and duel.since["hit"] < 0.06 else BOSS
            gaze = is_boss * (duel.knight.x - body.x)
            hk.paint(stage, outline, hk.BLACK)
            hk.paint(stage, inside, colour, gaze)
        if duel.since["slash"] < 0.2:
            hk.paint(stage, duel.blade, (150, 170, 210))
        colour = (190, 170, 190) if duel.since["hurt"] < 1 else hk.WHITE
        hk.paint(stage, duel.knight, colour, gaze=duel.facing * self.shows_facing)
        places = (self.motes[:, :2] + self.drifts * self.ticks * hk.TICK) % (1280, 720)
        for (x, y), size in zip(places.tolist(), self.motes[:, 2].tolist(), strict=True):
            hk.paint(stage, hk.Body(x, hk.FLOOR - y - size / 2, size, size), (235, 215, 200))

        shaken = duel.since["hurt"] < SHAKE_SECONDS or duel.pose == "slam"
        dx, dy = self.chance.uniform(-SHAKE, SHAKE, 2) * shaken
        left, top = MARGIN + round((self.camera + dx) * hk.ZOOM), MARGIN + round(dy * hk.ZOOM)
        frame[30:] = world[top + 30 : top + 216, left : left + 384]  # the masks stay on top


class SmallArena(HardArena):
    boss_scale = (0.46, 0.7)  # at rest, 51 by 84
    shows_facing = False


ARENAS = {"practice": hk.Arena, "hard": HardArena, "small": SmallArena}


def run_in(name: str, flags: Sequence[str]) -> None:
    """The script's `main`, in one of the ARENAS. A stored fight of another arena is refused."""

    def resume_command(args: Namespace) -> str:
        words = ["--small"] * (name == "small") + ["--resume", str(args.folder)]
        return f"python -m benchmarks.hollow_knight.hard_arena {shlex.join(words)}"

    with ExitStack() as patches:
        if name != "practice":
            patches.enter_context(mock.patch.object(hk, "Arena", ARENAS[name]))
            patches.enter_context(mock.patch.object(hk, "task_name", return_value=name))
            patches.enter_context(mock.patch.object(hk, "resume_command", resume_command))
        hk.main(["--practice", *flags])


def main(flags: Sequence[str]) -> None:
    name = "small" if "--small" in flags else "hard"
    run_in(name, [flag for flag in flags if flag != "--small"])


if __name__ == "__main__":
    main(sys.argv[1:])
