"""Record 15 fights of a scripted player, train on from them, and score both.

    python -m benchmarks.hollow_knight.taught practice --seed 1 --total-timesteps 10000
    python -m benchmarks.hollow_knight.taught hard --seed 1 --total-timesteps 10000

The arena is `practice`, `hard` or `small`, and the script's flags follow its name. The fights are
recorded as --record does it, from the keys that the player holds. The player and the agent are
scored in fights that neither has met.
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import dqn_hollow_knight as hk
from benchmarks.hollow_knight.hard_arena import ARENAS, LAG, run_in
from rigs.boss_player import LagPlayer, Player

RECORDED_FIGHTS = 15
# An arena's seed is the run's seed and a stream, so that each stream has fights of its own.
RECORDING_STREAM = 3
SCORING_STREAM = 1


def with_player(name: str, seed: int, stream: int, masks: int = 9) -> hk.Arena:
    """An arena in which the teacher that suits it is playing."""
    player = Player(seed) if name == "practice" else LagPlayer(seed, LAG)
    return ARENAS[name]([seed, stream], masks, player)


def players_win_rate(arena: hk.Arena, fights: int) -> float:
    """By the arena's own count, which needs no pictures."""
    wins: list[bool] = []
    while len(wins) < fights:
        duel = arena.duel
        while arena.duel is duel:  # the arena makes a new one when a fight is over
            arena.wait(seconds=0.3)
        wins.append(duel.health == 0)
    return float(np.mean(wins))


def main(name: str, *flags: str) -> None:
    """Record the teacher in the named arena, train from that, and print its own win rate."""
    args = hk.parse_args(["--practice", *flags])
    with tempfile.TemporaryDirectory() as recording:
        args.folder = Path(recording)
        recorder = hk.Recorder(with_player(name, args.seed, RECORDING_STREAM, args.masks), args)
        with mock.patch.object(hk, "task_name", return_value=name):
            while len(list(args.folder.glob("*.npz"))) < RECORDED_FIGHTS:
                recorder.record()
        run_in(name, [*flags, "--fights", recording])
    watched = with_player(name, args.seed, SCORING_STREAM, args.masks)
    print("The teacher's win rate:", players_win_rate(watched, args.eval_episodes))


if __name__ == "__main__":
    main(*sys.argv[1:])
