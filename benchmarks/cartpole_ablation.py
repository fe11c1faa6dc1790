"""Switch off each of dqn_cartpole.py's departures from plain DQN, on a task where it should count.

    python benchmarks/cartpole_ablation.py --seeds 1-3
    python benchmarks/cartpole_ablation.py "cut returns" "masks"

A departure that has no flag is edited out of a copy. Each is then a sweep of its own.
"""

import argparse
from pathlib import Path

import sweep

SCRIPT = Path(__file__).resolve().parent.parent / "dqn_cartpole.py"
MILLI = "cartpole_tasks:MilliPendulum-v0"

# The task, then flags, or a text of the script and what replaces it.
WITHOUT: dict[str, tuple[str, str | tuple[str, str]]] = {
    "n-step returns": ("LunarLander-v3", "--n-step 1"),
    "cut returns": ("CliffWalking-v1", "--no-cut-returns"),
    "lasting actions": ("MountainCar-v0", "--explore-repeat 1"),
    "falling rate": ("FrozenLake-v1", "--end-rate 1 --eval-episodes 1000"),
    "masks": ("Taxi-v4", "--no-masks"),
    "reward unit": (MILLI, "--reward-unit 1"),
    "standardised inputs": ("MountainCar-v0", ('"standardise_on")', '"nothing")')),
    "value scale": ("MountainCar-v0", ("VALUE_SCALE = 10 ", "VALUE_SCALE = 1 ")),
    "LayerNorm": ("MountainCar-v0", ("nn.LayerNorm", "nn.Identity")),
    "zero head": ("MountainCar-v0", ("nn.init.zeros_(parameter)", "pass")),
    "double targets": ("MountainCar-v0", ("online(batch.next_obs)", "target(batch.next_obs)")),
}


def variant(name: str, folder: Path) -> tuple[Path, list[str]]:
    """The script and the flags of a run without this departure."""
    task, change = WITHOUT[name]
    if isinstance(change, str):
        return SCRIPT, ["--env-id", task, *change.split()]
    text = SCRIPT.read_text("utf-8")
    if change[0] not in text:
        raise SystemExit(f"error: {SCRIPT.name} no longer has {change[0]}")
    copy = folder / f"{name}.py".replace(" ", "_")
    copy.write_text(text.replace(*change), "utf-8")
    return copy, ["--env-id", task]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WITHOUT), help=", ".join(WITHOUT))
    parser.add_argument("--seeds", default="1-2")
    parser.add_argument("--out", type=Path, default=Path("runs/ablation"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        script, flags = variant(name, args.out)
        print(f"Without {name}, on {flags[1]}:")
        sweep.main(
            [str(script), "--out", str(args.out / name), "--seeds", args.seeds, "--", *flags]
        )


if __name__ == "__main__":
    main()
