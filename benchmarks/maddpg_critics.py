"""MADDPG's central critics against DDPG's local ones, on the four tasks of the paper's tables.

    python benchmarks/maddpg_critics.py --out runs/critics

Both kinds train on the same budget, through sweep.py, so the same command goes on after a stop.
The competitive tasks train by self-play. Each team then meets the opponents of both kinds from
the next seed, so that no team plays those it grew up with.
"""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import sweep
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import maddpg_mpe

CRITICS = ["central", "local"]
TASKS = {  # the budget, and the figures to show
    "simple_speaker_listener": (40_000, ["eval_return", "success", "distance"]),
    "simple_spread": (640_000, ["eval_return", "distance", "collisions"]),
    "simple_adversary": (40_000, ["eval_return", "success", "adversary_success"]),
    "simple_tag": (640_000, ["touches"]),
}
EPISODES = 200


def cross_play(team_run: Path, opponent_run: Path) -> dict[str, Any]:
    """What `--evaluate TEAM_RUN --opponent OPPONENT_RUN` reports, without the random score."""
    flags = ["--evaluate", str(team_run), "--opponent", str(opponent_run)]
    args = maddpg_mpe.parse_args(flags)
    return maddpg_mpe.score(args, *maddpg_mpe.load_sides(args, team_run), EPISODES)


def compare(task: str, folder: Path, seeds: int) -> dict[str, list[dict[str, Any]]]:
    """Train both kinds, and return each seed's results for each match."""
    competitive = task in maddpg_mpe.TEAMS
    budget = TASKS[task][0]
    flags = ["--env-id", task, "--opponent", "learning", "--total-timesteps", str(budget)]
    flags += ["--eval-episodes", str(20 if competitive else EPISODES)]
    grid = ["--seeds", f"1-{seeds}", "--vary", "critic", *CRITICS, "--jobs", "1"]
    sweep.main([maddpg_mpe.__file__, "--out", str(folder), *grid, "--", *flags])

    def run(critic: str, i: int) -> Path:
        return folder / f"critic={critic}" / f"seed-{i % seeds + 1}"

    if competitive:
        return {
            f"{ours} against {theirs}": [
                cross_play(run(ours, i), run(theirs, i + 1)) for i in range(seeds)
            ]
            for ours, theirs in itertools.product(CRITICS, CRITICS)
        }
    return {
        critic: [json.loads((run(critic, i) / "results.json").read_bytes()) for i in range(seeds)]
        for critic in CRITICS
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="gets the runs and table.md")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    torch.set_num_threads(1)

    lines = []
    for task in args.tasks:
        figures = TASKS[task][1]
        rows = [[task, *figures], ["---"] * (1 + len(figures))]
        for match, results in compare(task, args.out / task, args.seeds).items():
            rows.append([match, *(sweep.cell([row[key] for row in results]) for key in figures)])
        lines += [f"| {' | '.join(row)} |" for row in rows] + [""]
        (args.out / "table.md").write_text("\n".join(lines), encoding="utf-8")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
