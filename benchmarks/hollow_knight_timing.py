"""Whether learning makes a live step late, and whether memory grows.

    xvfb-run -s "-screen 0 1920x1200x24" python benchmarks/hollow_knight_timing.py steps
    xvfb-run -s "-screen 0 1920x1200x24" python benchmarks/hollow_knight_timing.py memory

Both train the default network against the practice arena in a 1280x720 window of another process,
through real capture and real key events. Linux only. `steps` plays at the live rate. `memory` takes
the waits out of each step, to get through 10,000 of them after a small replay is full.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests/hollow_knight")]
import arena_window  # noqa: E402

import dqn_hollow_knight as hk  # noqa: E402

BUFFER = 2000


class Measured(hk.BossFight):
    """Notes how long after its time each step presses its keys, and takes its frame."""

    def __init__(self, window: hk.Window, args: argparse.Namespace) -> None:
        super().__init__(window, args)
        self.window, self.rows = window, np.zeros((args.total_timesteps, 3))
        self.count = 0
        self.beat: float | None = None  # when this step should begin

    def reset(self) -> np.ndarray:
        self.beat = None
        return super().reset()

    def step(self, action: hk.Action) -> tuple[np.ndarray, float, bool]:
        began = time.perf_counter()
        self.beat = self.beat or self.window.due
        result = super().step(action)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        ended = time.perf_counter() - hk.STEP_SECONDS
        self.rows[self.count] = began - self.beat, ended - self.beat, pages * 4096 / 1e6
        self.count, self.beat = self.count + 1, self.window.due
        return result


def measure(steps: int) -> np.ndarray:
    with (
        tempfile.TemporaryDirectory() as folder,
        arena_window.launch([sys.executable]) as rig,
        hk.open_window("Hollow Knight", hk.bind_keys(["jump=space"])) as window,
    ):
        rig("focus")
        flags = f"--total-timesteps {steps} --buffer-size {BUFFER} --learning-starts 0 --device cpu"
        args = hk.parse_args([*flags.split(), "--run-dir", folder])
        env = Measured(window, args)
        _, totals = hk.train(args, env)
    print(f"{totals['steps']} steps, {totals['updates']} updates, load {os.getloadavg()[0]:.1f}")
    return env.rows[: env.count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["steps", "memory"])
    parser.add_argument("--steps", type=int, default=1200, help="for `steps`")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.what == "steps":
        rows = measure(args.steps)
        for name, late in [("keys pressed", rows[:, 0] * 1e3), ("frame read", rows[:, 1] * 1e3)]:
            median, p99, worst = np.percentile(late, [50, 99, 100])
            figures = f"median {median:.1f} ms, 99th percentile {p99:.1f}, worst {worst:.1f}"
            print(f"{name}: {np.mean(abs(late) <= 20):.1%} within 20 ms; {figures}")
    else:
        hk.STEP_SECONDS, hk.PRESS_SECONDS = 0.002, 0.001
        megabytes = measure(2 * BUFFER + 10_000)[-10_000:, 2].reshape(5, -1).max(axis=1)
        print("peak resident MB in each 2,000 steps:", *megabytes.round())


if __name__ == "__main__":
    main()
