"""What one update costs as a simple_spread team grows, with separate and with shared weights.

    python benchmarks/maddpg_scaling.py

Both get the same batch of 256 transitions, although a run with shared weights takes fewer. Time is
the median on one CPU thread, and memory is all that the update allocates.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
import time
import timeit
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import maddpg_mpe as m

BATCH_SIZE = 256


def cost(n: int, flags: list[str], repeats: int) -> tuple[float, float]:
    """Milliseconds and megabytes."""
    args = m.parse_args(["--env-id", "simple_spread", "--env-kwargs", f"N={n}", *flags])
    agents = m.inspect_env(args)
    seats, nobody = m.pick_sides(args, agents)
    actors = m.Actors(agents, seats, args.hidden_size, args.share_weights, args.features)
    online = m.Networks(actors, m.Critics(actors, args.hidden_size, central=True))
    optimizer = torch.optim.Adam(online.parameters(), fused=True)

    worlds = m.make_envs(args, agents, BATCH_SIZE)
    obs = torch.as_tensor(worlds.reset(BATCH_SIZE, seed=1))
    action = m.joint_action(obs, actors, nobody, args.exploration_noise)
    next_obs, reward = (torch.as_tensor(each).float() for each in worlds.step(action.numpy())[:2])
    batch = m.Batch(obs, action, reward, next_obs, torch.full_like(reward, args.gamma))
    target = copy.deepcopy(online)

    def update() -> None:  # on a copy, of which nothing can be cached
        m.update(copy.deepcopy(batch), online, target, nobody, optimizer, args.tau)

    update()  # the first one also makes Adam's state
    seconds = timeit.repeat(update, timer=time.process_time, repeat=repeats, number=1)
    with torch.profiler.profile(profile_memory=True) as profile:
        update()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    return 1e3 * statistics.median(seconds), allocated / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--teams", type=int, nargs="+", default=[3, 10, 30])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| N | Separate, ms | Shared, ms | Times cheaper | Separate, MB | Shared, MB |")
    print("|---" * 6 + "|")
    for n in args.teams:
        separate, shared = (cost(n, flags, args.repeats) for flags in ([], ["--share-weights"]))
        times = f"{separate[0]:.0f} | {shared[0]:.0f} | {separate[0] / shared[0]:.1f}"
        print(f"| {n} | {times} | {separate[1]:.0f} | {shared[1]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
