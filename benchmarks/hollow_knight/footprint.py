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

STEPS, COPIES = 200, 450


def main() -> None:
    frames = np.random.default_rng(0).integers(256, size=(STEPS + 1, 3, 43, 76), dtype=np.uint8)
    fight = hk.Fight(frames, np.full(STEPS, ""), np.zeros(STEPS), True, False)
    with tempfile.TemporaryDirectory() as scratch:
        run, script = Path(scratch, "run"), [sys.executable, hk.__file__, "--eval-episodes", "1"]
        flags = ["--practice", "--learning-starts", "100", "--total-timesteps", "110"]
        flags += ["--train-frequency", "10000"]  # or all those fights would take an hour to learn
        subprocess.run([*script, *flags, "--run-dir", str(run)], check=True)
        hk.save_fight(Path(scratch), fight, "practice")
        (noise,) = Path(scratch).glob("*.npz")
        for number in range(COPIES):
            (run / f"fights/{number}.npz").hardlink_to(noise)
        subprocess.run([*script, "--resume", str(run), "--total-timesteps", "300"], check=True)
        saved = sum(path.stat().st_size for path in run.iterdir() if path.is_file())
        fights = noise.stat().st_size / STEPS / hk.STEP_SECONDS
    print(f"Peak: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9:.2f} GB")
    print(f"Written: {3600 * (fights + saved / hk.SAVE_EVERY) / 1e9:.2f} GB an hour")


if __name__ == "__main__":
    main()
