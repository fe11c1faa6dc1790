"""dqn_hollow_knight.py in an arena that is no easy mark. It takes the script's flags.

    python benchmarks/hollow_knight_hard.py --practice --capture-video

The duel is the practice fight's. What changes is what the real game has and that fight lacks:

- The boss and its ball have one colour in every pose: the hue of Hornet's cloak at the scenery's
  mean brightness, with a dark outline. Only the boss's shape announces an attack.
- The scenery has the brightness of three recorded fights of the real game, their contrast at each
  of four scales, and the tint of Hornet's arena.
- The camera follows the knight, and shakes after a wound and when the boss lands.
- Bright particles, up to the knight's width, drift over everything.
- Every key acts a step late.
"""

import sys
from collections import deque
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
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
    def __init__(
        self, seed: int | list[int], masks: int, spectator: hk.Spectator | None = None
    ) -> None:
        super().__init__(seed, masks, spectator)
        self.chance = self.rng.spawn(1)[0]  # so that drawing changes no duel
        self.wanted: set[str] = set()
        self.on_their_way = deque([self.wanted] * LAG)
        self.camera = 0.0
        self.motes = self.chance.uniform((0, 0, 12), (1280, 720, 40), (PARTICLES, 3))  # x, y, size
        self.drifts = self.chance.uniform(-DRIFT, DRIFT, (PARTICLES, 2))

    def hold(self, buttons: set[str]) -> None:
        self.wanted = set(buttons)

    def wait(self, seconds: float, idle: hk.Idle) -> None:
        for _ in hk.pause(seconds):
            self.on_their_way.append(self.wanted)
            super().hold(self.on_their_way.popleft())
            super().wait(hk.TICK, idle)
            aim = FOLLOW * (self.duel.knight.x - 640)
            self.camera += (aim - self.camera) * hk.TICK / FOLLOW_SECONDS

    def paint_fight(self, frame: np.ndarray) -> None:
        duel, world = self.duel, backdrop().copy()
        stage = world[MARGIN:, MARGIN:]
        world[MARGIN + round(hk.FLOOR * hk.ZOOM) :] //= 2
        for body in filter(None, [duel.boss if duel.health else None, duel.ball]):
            is_boss = body is duel.boss
            width, height = (max(side - 2 * OUTLINE, 0) for side in (body.width, body.height))
            inside = hk.Body(body.x, body.y + OUTLINE, width, height)
            colour = hk.WHITE if is_boss and duel.since["hit"] < 0.06 else BOSS
            hk.paint_body(stage, body, hk.BLACK)
            hk.paint_body(stage, inside, colour, gaze=is_boss * duel.towards_knight(1))
        if duel.since["strike"] < 0.2:
            hk.paint_body(stage, duel.blade, (150, 170, 210))
        colour = (190, 170, 190) if duel.since["hurt"] < 1 else hk.WHITE
        hk.paint_body(stage, duel.knight, colour, gaze=duel.facing)
        places = (self.motes[:, :2] + self.drifts * self.ticks * hk.TICK) % (1280, 720)
        for (x, y), size in zip(places.tolist(), self.motes[:, 2].tolist(), strict=True):
            hk.paint(stage, x, y, size, size, (235, 215, 200))

        shaken = duel.since["hurt"] < SHAKE_SECONDS or duel.pose == "slam"
        dx, dy = self.chance.uniform(-SHAKE, SHAKE, 2) * shaken
        left, top = MARGIN + round((self.camera + dx) * hk.ZOOM), MARGIN + round(dy * hk.ZOOM)
        frame[:] = world[top : top + 216, left : left + 384]


if __name__ == "__main__":
    with patch.object(hk, "Arena", HardArena):
        hk.main(["--practice", *sys.argv[1:]])
