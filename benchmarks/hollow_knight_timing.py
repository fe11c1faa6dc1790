"""Whether learning makes a live step late, and whether memory grows. Linux only.

    xvfb-run -s "-screen 0 1920x1200x24" python benchmarks/hollow_knight_timing.py steps
    python benchmarks/hollow_knight_timing.py memory

Both train the default network, with a small replay. `steps` plays at the live rate against the
arena in a 1280x720 window of another process, through real capture and real key events. `memory`
plays practice fights for 10,000 steps after replay is full.
"""

import argparse
import ctypes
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


class Timed(hk.BossFight):
    """Notes how long after its time each step presses its keys, and has read its frame."""

    def __init__(self, window: hk.Window, args: argparse.Namespace) -> None:
        super().__init__(window, args)
        self.window = window
        self.late: list[tuple[float, float]] = []

    def step(self, action: hk.Action) -> tuple[np.ndarray, float, bool]:
        due, began = self.window.due, time.perf_counter()
        result = super().step(action)
        self.late.append((began - due, time.perf_counter() - due - hk.STEP_SECONDS))
        return result


class Heap(ctypes.Structure):
    """glibc's mallinfo2. The fifth and eighth figures are the bytes in use."""

    _fields_ = [("figures", ctypes.c_size_t * 10)]


class Weighed(hk.BossFight):
    """Notes the megabytes that are resident, and those allocated, at each step."""

    def __init__(self, game: hk.Game, args: argparse.Namespace) -> None:
        super().__init__(game, args)
        self.megabytes: list[tuple[float, float]] = []
        self.mallinfo = ctypes.CDLL(None).mallinfo2
        self.mallinfo.restype = Heap

    def step(self, action: hk.Action) -> tuple[np.ndarray, float, bool]:
        pages, heap = int(Path("/proc/self/statm").read_text().split()[1]), self.mallinfo().figures
        self.megabytes.append((pages * os.sysconf("SC_PAGE_SIZE") / 1e6, (heap[4] + heap[7]) / 1e6))
        return super().step(action)


def train(args: argparse.Namespace, env: hk.BossFight) -> None:
    with tempfile.TemporaryDirectory() as args.run_dir:
        _, totals = hk.train(args, env)
    print(f"{totals['steps']} steps, {totals['updates']} updates, load {os.getloadavg()[0]:.1f}")


def settings(steps: int) -> argparse.Namespace:
    flags = f"--total-timesteps {steps} --buffer-size {BUFFER} --learning-starts 0 --device cpu"
    return hk.parse_args(flags.split())


def time_steps(args: argparse.Namespace) -> None:
    with (
        arena_window.launch([sys.executable]) as rig,
        hk.open_window("Hollow Knight", hk.bind_keys(["jump=space"])) as window,
    ):
        rig("focus")
        train(args, env := Timed(window, args))
    for name, late in zip(["keys pressed", "frame read"], np.array(env.late).T * 1e3, strict=True):
        median, p99, worst = np.percentile(late, [50, 99, 100])
        figures = f"median {median:.1f} ms, 99th percentile {p99:.1f}, worst {worst:.1f}"
        print(f"{name}: {np.mean(abs(late) <= 20):.1%} within 20 ms; {figures}")


def weigh(args: argparse.Namespace) -> None:
    train(args, env := Weighed(hk.Arena(0, args.masks), args))
    resident, allocated = np.transpose(env.megabytes[-10_000:]).reshape(2, 5, -1)
    print("In each 2,000 steps, the peak resident MB:", *resident.max(axis=1).round())
    print("and the least allocated, which a leak would raise:", *allocated.min(axis=1).round(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["steps", "memory"])
    parser.add_argument("--steps", type=int, default=800, help="for `steps`")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.what == "steps":
        time_steps(settings(args.steps))
    else:
        weigh(settings(BUFFER + 10_000))


if __name__ == "__main__":
    main()
