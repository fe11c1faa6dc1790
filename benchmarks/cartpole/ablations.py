"""What each of dqn_cartpole.py's departures from DQN is worth, and each of its recipes.

    pip install box2d
    python -m benchmarks.cartpole.ablations --out runs/ablations

It writes a copy of the script for each change, and sweeps the copies against the original. A change
is tried on one task, where it might be expected to matter. The budget is a quarter of the default,
so the figures tell how fast a copy learns, and not where it would end.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from tools.apply_recipe import patched

SCRIPT = Path("dqn_cartpole.py")
RECIPE_FOLDER = Path("docs/changes")
FLAGS = ["--total-timesteps", "64000", "--check-every", "128000", "--eval-episodes", "30"]

# For each ablation, the text that it replaces in the script, and what it puts there.
EDITS = {
    "one_step": {'"--n-step", type=count, default=4': '"--n-step", type=count, default=1'},
    "no_advantage_learning": {"type=share, default=0.8,": "type=share, default=0,"},
    "no_holds": {"LONGEST_HOLD = 20": "LONGEST_HOLD = 1", "MEAN_HOLD = 2.78": "MEAN_HOLD = 1"},
    "raw_inputs": {"(obs.float() - self.mean) / self.std": "obs.float()"},
    "no_layer_norm": {"nn.LayerNorm(width)": "nn.Identity()"},
    "constant_rate": {"LAST_RATE = 0.03": "LAST_RATE = 1"},
    "slow_target": {'default=0.2, help="how fast': 'default=0.005, help="how fast'},
}
# The changes to try on each task. One that is not among the EDITS is a recipe.
TRIALS = {
    "MountainCar-v0": ["one_step", "no_holds", "raw_inputs", "prioritised_replay"],
    "LunarLander-v3": [
        "no_advantage_learning",
        "no_layer_norm",
        "constant_rate",
        "slow_target",
        "double_dqn",
        "dueling_head",
        "quantile_head",
    ],
}


def changed_source(change: str) -> str:
    """The script's text, after one of the EDITS or a recipe."""
    source = SCRIPT.read_text("utf-8")
    if change not in EDITS:
        return patched(source, (RECIPE_FOLDER / f"{change}.diff").read_text("utf-8"))
    for old, new in EDITS[change].items():
        assert old in source, f"the script no longer has {old!r}"
        source = source.replace(old, new)
    return source


def main() -> None:
    """Sweep each task's copies. Each sweep prints its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder for copies and sweeps")
    args, sweep_flags = parser.parse_known_args()  # such as --seeds and --jobs
    args.out.mkdir(parents=True, exist_ok=True)
    for env_id, changes in TRIALS.items():
        copies = [args.out / f"{change}.py" for change in changes]
        for copy in copies:
            copy.write_text(changed_source(copy.stem), "utf-8")
        sweep = [sys.executable, "benchmarks/sweep.py", SCRIPT, *copies, *sweep_flags]
        report = ["--out", args.out / env_id, "--metric", "eval_return", "cpu_seconds"]
        command = [*sweep, *report, "--", "--env-id", env_id, *FLAGS]
        subprocess.run([str(word) for word in command], check=True)


if __name__ == "__main__":
    main()
