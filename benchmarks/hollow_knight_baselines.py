"""How hard the practice fight is, for players that do not learn.

    python benchmarks/hollow_knight_baselines.py
    python benchmarks/hollow_knight_baselines.py --hard   # in the arena of hollow_knight_hard.py

The scripted players read the arena's true state, which the agent never sees.
"""

import argparse
import copy
import dataclasses
import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from hollow_knight_hard import HardArena

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import dqn_hollow_knight as hk

Player = Callable[[hk.Duel, np.random.Generator], tuple[str, str]]  # gives (move, act) by name


def towards_boss(duel: hk.Duel) -> str:
    return "right" if duel.boss.x > duel.knight.x else "left"


def random_play(duel: hk.Duel, rng: np.random.Generator) -> tuple[str, str]:
    return rng.choice(hk.MOVES), rng.choice(hk.ACTS["basic"])


def walk_and_slash(duel: hk.Duel, rng: np.random.Generator) -> tuple[str, str]:
    return towards_boss(duel), "attack"


def stop_in_reach(duel: hk.Duel, rng: np.random.Generator) -> tuple[str, str]:
    """Walks at the boss and slashes, but not into it."""
    gap = (duel.boss.x - duel.knight.x) * duel.facing
    return "" if 0 < gap < 190 else towards_boss(duel), "attack"


def dodge(duel: hk.Duel, rng: np.random.Generator) -> tuple[str, str]:
    """Also answers each attack, which shows that the fight can be won."""
    knight, boss = duel.knight, duel.boss
    if boss.y > 0:
        return "left" if boss.vx > 0 else "right", ""
    for threat in filter(None, [boss, duel.ball]):
        if threat.vx and 0 < (knight.x - threat.x) / threat.vx < 0.45:
            return "", "long-jump"
    return stop_in_reach(duel, rng)


def dodge_ahead(duel: hk.Duel, rng: np.random.Generator) -> tuple[str, str]:
    """Dodges in the duel as it would be a step from now, for keys that act that much late."""
    soon = copy.copy(duel)
    for name in ("knight", "boss", "ball"):
        if body := getattr(duel, name):
            setattr(soon, name, dataclasses.replace(body, x=body.x + body.vx * hk.STEP_SECONDS))
    return dodge(soon, rng)


def always(move: str, act: str) -> Player:
    return lambda duel, rng: (move, act)


def score(player: Player, fights: int, hard: bool = False) -> dict[str, float]:
    args = hk.parse_args(["--practice"])
    arena, rng = (HardArena if hard else hk.Arena)(0, args.masks), np.random.default_rng(0)

    def policy(obs: np.ndarray) -> hk.Action:
        move, act = player(arena.duel, rng)
        return hk.MOVES.index(move), hk.ACTS["basic"].index(act)

    return hk.evaluate(hk.BossFight(arena, args), policy, fights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fights", type=int, default=100)
    parser.add_argument("--hard", action="store_true")
    args = parser.parse_args()
    easy = [random_play, walk_and_slash, stop_in_reach, dodge]
    print("| Player | Wins | Mean return |\n|---|---|---|")
    for player in [random_play, dodge, dodge_ahead] if args.hard else easy:
        result = score(player, args.fights, args.hard)
        print(f"| {player.__name__} | {result['win_rate']:.1%} | {result['eval_return']:.1f} |")
    if args.hard:
        return
    # Shown only blank frames, a greedy agent must repeat one action, whatever it has learnt.
    actions, fights = itertools.product(hk.MOVES, hk.ACTS["basic"]), args.fights // 5
    rates = [score(always(*action), fights)["win_rate"] for action in actions]
    print(f"| best constant action, of {fights} fights each | {max(rates):.1%} | |")


if __name__ == "__main__":
    main()
