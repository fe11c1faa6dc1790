"""Record 15 fights of a scripted player, train on from them, and score both.

    python -m benchmarks.hollow_knight.taught practice --seed 1 --total-timesteps 10000
    python -m benchmarks.hollow_knight.taught hard --seed 1 --total-timesteps 10000

The script's flags follow the arena's name. The fights are recorded as --record does it, from the
keys that the player holds. The player and the agent are scored in fights that neither has met.
"""

import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import dqn_hollow_knight as hk
from benchmarks.hollow_knight.hard_arena import HardArena
from rigs.boss_player import Player

ARENAS, RECORDED_FIGHTS = {"practice": hk.Arena, "hard": HardArena}, 15


def players_win_rate(arena: hk.Arena, fights: int) -> float:
    """By the arena's own count, which needs no pictures."""
    wins: list[bool] = []
    while len(wins) < fights:
        duel = arena.duel
        while arena.duel is duel:
            arena.wait(0.3)
        wins.append(duel.health == 0)
    return float(np.mean(wins))


def main(name: str, *flags: str) -> None:
    args, arena = hk.parse_args(["--practice", *flags]), ARENAS[name]
    torch.set_num_threads(1)
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(args.seed)
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as recording:
        setup = hk.parse_args(["--practice", "--run-dir", recording])
        recorder = hk.Recorder(arena([args.seed, 3], args.masks, Player(args.seed)), setup)
        while len([*setup.folder.glob("*.npz")]) < RECORDED_FIGHTS:
            recorder.record()
        args.fights = [Path(recording)]
        totals = hk.train(args, hk.BossFight(arena([args.seed, 0], args.masks), args))
    env = hk.BossFight(arena([args.seed, 1], args.masks), args)
    results = hk.evaluate(env, hk.load_policy(args.folder), args.eval_episodes)
    watched = arena([args.seed, 1], args.masks, Player(args.seed))
    results["players_win_rate"] = players_win_rate(watched, args.eval_episodes)
    hk.save_file(args.folder / "results.json", results | totals)
    print(results | totals)


if __name__ == "__main__":
    main(*sys.argv[1:])
