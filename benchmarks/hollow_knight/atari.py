"""The script's own network, replay and `train` on a game that we did not write.

    pip install ale-py
    python -m benchmarks.hollow_knight.atari Boxing --eval-episodes 20

The script's flags follow the game's name. Give `--mirror 0` to a game whose sides differ, as in
Pong, where "left" moves the bat down. The rules are the Atari 100k benchmark's: a step is 4
frames, actions do not stick, and a game starts with up to 30 idle frames. In training, a reward
is cut to its sign and a lost life is an ending. A score is the raw score of a whole game.
"""

import copy
import random
import re
import sys
from argparse import Namespace

import ale_py
import numpy as np
import torch
from ale_py import roms

import dqn_hollow_knight as hk

GAMES = {rom.replace("_", ""): rom for rom in roms.get_all_rom_ids()}
STEP_FRAMES = 4
MAX_IDLE_FRAMES = 30
MAX_FRAMES = 108_000  # in a game: half an hour
SCORING_EPSILON = 0.001  # the share of random actions in a scored game
SEED_LIMIT = 2**31  # the emulator's seed is a signed 32-bit integer


class Atari:
    """An `Env`. The move is a direction, and the act is the button."""

    def __init__(self, game: str, args: Namespace, by_life: bool) -> None:
        self.by_life = by_life  # a lost life is an ending, as it is in training
        self.rng = np.random.default_rng([args.seed, int(not by_life)])
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale = ale_py.ALEInterface()
        self.ale.setInt("random_seed", int(self.rng.integers(SEED_LIMIT)))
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
        """Restart, and idle for a random time so that games differ."""
        self.ale.reset_game()
        self.score = 0
        for _ in range(self.rng.integers(1, MAX_IDLE_FRAMES + 1)):
            self.score += self.ale.act(ale_py.Action.NOOP)

    def reset(self) -> np.ndarray:
        """Go on with the next life, or start a game if none is left. Returns the first frame."""
        if self.ale.game_over():
            self.new_game()
        self.lives = self.ale.lives()
        return hk.observe(self.ale.getScreenRGB())

    def press(self, action: hk.Action) -> None:
        """Play one step."""
        moves, acts = self.controls
        move = moves[action[0]]
        act = acts[action[1]]
        pressed = self.actions[move][-1 if act else 0]  # the one with the button is listed last
        self.points = 0
        for _ in range(STEP_FRAMES - 1):
            self.points += self.ale.act(pressed)
        self.before = self.ale.getScreenRGB()
        self.points += self.ale.act(pressed)
        self.score += self.points

    def outcome(self) -> hk.Outcome:
        """What that step led to. An ending is a win if the game's score is above 0."""
        has_died = self.by_life and self.ale.lives() < self.lives
        is_over = self.ale.game_over() or has_died
        screen = np.maximum(self.before, self.ale.getScreenRGB())  # sprites flicker between frames
        reward = float(np.sign(self.points))
        won = self.score > 0 if is_over else None
        return hk.Outcome(hk.observe(screen), reward, won)

    def hold(self, buttons: set[str]) -> None:
        """No key stays down between steps."""


def score(env: Atari, policy: hk.Policy) -> int:
    """The raw score of one whole game."""
    policy = copy.copy(policy)  # so that no later game starts with this one's actions in mind

    def player(obs: np.ndarray) -> hk.Action:
        """The policy's action, or now and then a random one."""
        if env.rng.random() < SCORING_EPSILON:
            return tuple(env.rng.integers([len(choices) for choices in env.controls]))
        return policy(obs)

    hk.play(env, player, limit=MAX_FRAMES // STEP_FRAMES)
    return env.score


def main(game: str, *flags: str) -> None:
    """Train on a game, and print the kept policy's mean score."""
    args = hk.parse_args(["--total-timesteps", "100000", *flags])
    torch.set_num_threads(1)
    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    args.folder.mkdir(parents=True, exist_ok=True)
    hk.train(args, Atari(game, args, by_life=True))
    test = Atari(game, args, by_life=False)
    policy = hk.load_policy(args.folder)
    scores = [score(test, policy) for _ in range(args.eval_episodes)]
    error = np.std(scores) / max(len(scores) - 1, 1) ** 0.5
    print(f"{game}: {np.mean(scores):.1f} +- {error:.1f} (standard error) from {scores}")


if __name__ == "__main__":
    main(*sys.argv[1:])
