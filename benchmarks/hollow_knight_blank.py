"""The control: dqn_hollow_knight.py with the same rewards, but shown nothing.

    python benchmarks/hollow_knight_blank.py --practice

It takes the script's flags. If it won, the practice fight would not be a test of seeing.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import dqn_hollow_knight as hk

BLANK = np.zeros((3, hk.HEIGHT, hk.WIDTH), np.uint8)


class Blindfolded(hk.BossFight):
    def reset(self) -> np.ndarray:
        super().reset()
        return BLANK

    def step(self, action: hk.Action) -> tuple[np.ndarray, float, bool]:
        _, reward, terminated = super().step(action)
        return BLANK, reward, terminated


if __name__ == "__main__":
    with patch.object(hk, "BossFight", Blindfolded):
        hk.main()
