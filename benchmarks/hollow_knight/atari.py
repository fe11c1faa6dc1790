"""The script's own network, replay and `train` on a game that we did not write.

    pip install ale-py
    python -m benchmarks.hollow_knight.atari Boxing --eval-episodes 20

The script's flags follow the game's name. The rules are the Atari 100k benchmark's: a step is 4
frames, actions do not stick, and a game starts with up to 30 idle frames. In training, a reward
is cut to its sign and a lost life is an ending. A score is the raw score of a whole game.
"""

import copy
import random
import re
import sys
from argparse import Namespace
from typing import Any

import ale_py
import numpy as np
import torch
from ale_py import roms

import dqn_hollow_knight as hk

GAMES = {rom.replace("_", ""): rom for rom in roms.get_all_rom_ids()}
MAX_FRAMES, SCORING_EPSILON = 108_000, 0.001


class Atari:
    """An `Env`. The move is a direction, and the act is the button."""

    def __init__(self, game: str, args: Namespace, by_life: bool) -> None:
        self.by_life = by_life
        self.rng = np.random.default_rng([args.seed, int(not by_life)])
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale = ale_py.ALEInterface()
        self.ale.setInt("random_seed", int(self.rng.integers(2**31)))
        self.ale.setInt("max_num_frames_per_episode", MAX_FRAMES)
        self.ale.setFloat("repeat_action_probability", 0)
        self.ale.loadROM(str(roms.get_rom_path(GAMES[game.lower()])))
        # A direction that exists only with the button, or only without, gets that for both.
        self.actions: dict[str, list[ale_py.Action]] = {}
        for action in self.ale.getMinimalActionSet():
            move = " ".join(re.findall("up|down|left|right", action.name.lower()))
            self.actions.setdefault(move, []).append(action)
        self.controls = [list(self.actions), ["", "fire"]]
        self.new_game()

    def new_game(self) -> None:
        self.ale.reset_game()
        idle_frames = range(self.rng.integers(1, 31))
        self.score = sum(self.ale.act(ale_py.Action.NOOP) for _ in idle_frames)

    def reset(self) -> np.ndarray:
        if self.ale.game_over():
            self.new_game()
        self.lives = self.ale.lives()
        return hk.observe(self.ale.getScreenRGB())

    def press(self, action: tuple) -> str:
        move, act = self.controls[0][action[0]], self.controls[1][action[1]]
        pressed = self.actions[move][-1 if act else 0]
        self.points = sum(self.ale.act(pressed) for _ in range(3))
        self.before = self.ale.getScreenRGB()
        self.points += self.ale.act(pressed)
        self.score += self.points
        return f"{move} {act}".strip()

    def outcome(self) -> hk.Outcome:
        over = self.ale.game_over() or (self.by_life and self.ale.lives() < self.lives)
        frame = hk.observe(np.maximum(self.before, self.ale.getScreenRGB()))
        return hk.Outcome(frame, float(np.sign(self.points)), self.score > 0 if over else None)

    def hold(self, buttons: set[str]) -> None:
        """No key stays down between steps."""


def score(env: Any, policy: Any) -> int:
    policy = copy.copy(policy)

    def player(obs: np.ndarray) -> tuple:
        if env.rng.random() < SCORING_EPSILON:
            return tuple(env.rng.integers([len(choices) for choices in env.controls]))
        return policy(obs)

    hk.play(env, player, limit=MAX_FRAMES // 4)
    return env.score


def main(game: str, *flags: str) -> None:
    args = hk.parse_args(["--total-timesteps", "100000", *flags])
    torch.set_num_threads(1)
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(args.seed)
    args.folder.mkdir(parents=True, exist_ok=True)
    hk.train(args, Atari(game, args, by_life=True))
    test, policy = Atari(game, args, by_life=False), hk.load_policy(args.folder)
    scores = [score(test, policy) for _ in range(args.eval_episodes)]
    error = np.std(scores) / max(len(scores) - 1, 1) ** 0.5
    print(f"{game}: {np.mean(scores):.1f} +- {error:.1f} (standard error) from {scores}")


if __name__ == "__main__":
    main(*sys.argv[1:])
