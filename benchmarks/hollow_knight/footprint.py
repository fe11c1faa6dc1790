"""Peak memory with a full replay, and what an hour of play writes. Linux only.

    python -m benchmarks.hollow_knight.footprint

The fights are noise, which is the worst case for their files. The script starts from more of them
than its replay holds, at its default size, and then plays, learns and saves.
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import dqn_hollow_knight as hk

STEPS = 200  # in the fight of noise
COPIES = 450  # of that fight, which together overfill the replay
KILOBYTE = 1024  # the unit of ru_maxrss
GIGABYTE = 1e9
HOUR = 3600  # seconds


def noise_fight() -> hk.Fight:
    """A fight whose frames cannot be compressed."""
    shape = (STEPS + 1, 3, hk.HEIGHT, hk.WIDTH)
    frames = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    buttons = np.full(STEPS, "")
    return hk.Fight(frames, buttons, rewards=np.zeros(STEPS), terminated=True, won=False)


def main() -> None:
    """Start a run, fill its folder with noise, resume it, and print what that took."""
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        script = [sys.executable, hk.__file__, "--eval-episodes", "1"]
        flags = ["--practice", "--learning-starts", "100", "--total-timesteps", "110"]
        flags += ["--train-frequency", "10000"]  # or all those fights would take an hour to learn
        subprocess.run([*script, *flags, "--run-dir", str(run)], check=True)
        hk.save_fight(Path(scratch), noise_fight(), "practice")
        (noise,) = Path(scratch).glob("*.npz")
        for number in range(COPIES):
            (run / f"fights/{number}.npz").hardlink_to(noise)
        subprocess.run([*script, "--resume", str(run), "--total-timesteps", "300"], check=True)
        bytes_in_a_save = sum(path.stat().st_size for path in run.iterdir() if path.is_file())
        bytes_in_a_step = noise.stat().st_size / STEPS
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * KILOBYTE
    bytes_a_second = bytes_in_a_step / hk.STEP_SECONDS + bytes_in_a_save / hk.SAVE_EVERY
    print(f"Peak: {peak / GIGABYTE:.2f} GB")
    print(f"Written: {HOUR * bytes_a_second / GIGABYTE:.2f} GB an hour")


if __name__ == "__main__":
    main()
