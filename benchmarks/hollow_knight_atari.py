"""The agent of dqn_hollow_knight.py on games that we did not write: Atari, in 100,000 steps.

    pip install ale-py
    python benchmarks/hollow_knight_atari.py --game Boxing

It takes the script's flags, and runs the script's own network, update, replay and `train`. Only
the controls and the reward's scale come from the game: the move head picks a direction, the act
head whether to press the button, and a reward is cut to its sign.

The rules are the Atari 100k benchmark's. A step is 4 frames and shows the brighter of the last two.
Actions come from the game's minimal set, and do not stick. A game starts with up to 30 idle
frames. In training, a lost life is an ending. A score is the raw score of a whole game of at most
108,000 frames, with a random action in one step of 1,000.
"""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

import ale_py
import numpy as np
import torch
from ale_py import roms

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import dqn_hollow_knight as hk

GAMES = {rom.replace("_", ""): rom for rom in roms.get_all_rom_ids()}
MAX_FRAMES, SCORING_EPSILON = 108_000, 0.001


class Atari:
    """What `train` uses of a `BossFight`. With `by_life`, an episode is one life of a game."""

    reward_delay = 0

    def __init__(self, game: str, seed: list[int], by_life: bool, sideways: bool = False) -> None:
        self.name, self.by_life, self.sideways = game, by_life, sideways
        self.rng = np.random.default_rng(seed)
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale = ale_py.ALEInterface()
        self.ale.setInt("random_seed", int(self.rng.integers(2**31)))
        self.ale.setInt("max_num_frames_per_episode", MAX_FRAMES)
        self.ale.setFloat("repeat_action_probability", 0)
        self.ale.loadROM(str(roms.get_rom_path(GAMES[game])))

        # A direction that the game has only with the button, or only without, gets that for both.
        directions: dict[str, list[ale_py.Action]] = {}
        for action in self.ale.getMinimalActionSet():
            directions.setdefault(action.name.removesuffix("FIRE") or "NOOP", []).append(action)
        self.actions = [(actions[0], actions[-1]) for actions in directions.values()]
        self.branches = [len(self.actions), 2]
        # The buttons' names, as the picture shows them, tell the agent what a mirror does.
        sides = {"UP": "left", "DOWN": "right", "LEFT": "up", "RIGHT": "down"}
        names = sides if sideways else {side: side.lower() for side in sides}
        moves = [re.findall("|".join(sides), direction) for direction in directions]
        self.controls = [[" ".join(names[side] for side in move) for move in moves], ["", "fire"]]
        self.score, self.lives = 0, 0
        self.new_game()

    def new_game(self) -> None:
        self.ale.reset_game()
        self.score = sum(self.ale.act(ale_py.Action.NOOP) for _ in range(self.rng.integers(1, 31)))

    def observe(self, screen: np.ndarray) -> np.ndarray:
        return hk.observe(screen[30:182, 24:136].swapaxes(0, 1) if self.sideways else screen)

    def reset(self) -> np.ndarray:
        if self.ale.game_over():
            self.new_game()
        self.lives = self.ale.lives()
        return self.observe(self.ale.getScreenRGB())

    def step(self, action: hk.Action) -> tuple[np.ndarray, float, bool]:
        pressed = self.actions[action[0]][action[1]]
        points = sum(self.ale.act(pressed) for _ in range(3))
        before = self.ale.getScreenRGB()
        points += self.ale.act(pressed)
        self.score += points
        over = self.ale.game_over() or (self.by_life and self.ale.lives() < self.lives)
        frame = self.observe(np.maximum(before, self.ale.getScreenRGB()))
        return frame, float(np.sign(points)), over

    def stop(self) -> bool:
        return self.score > 0


def score(env: Atari, policy: hk.Policy, games: int, epsilon: float) -> list[int]:
    def player(obs: np.ndarray) -> hk.Action:
        return tuple(env.rng.integers(env.branches)) if env.rng.random() < epsilon else policy(obs)

    scores = []
    for _ in range(games):
        hk.play(env, player, limit=MAX_FRAMES)  # type: ignore[arg-type]
        scores.append(env.score)
    return scores


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--game", help="such as KungFuMaster or kung_fu_master")
    parser.add_argument("--sideways", action="store_true", help="show Boxing's ring on its side")
    own, flags = parser.parse_known_args(argv)
    budget = ["--total-timesteps", "100000", "--eval-episodes", "30"]
    is_set = {"--smoke", "--resume", "--evaluate"} & {flag.split("=")[0] for flag in flags}
    args = hk.parse_args(flags if is_set else budget + flags)
    saved = getattr(args, "game", "")  # as a setting, it is stored with the run
    game = args.game = (own.game or saved).lower().replace("_", "")
    args.sideways = own.sideways or getattr(args, "sideways", False)
    if game not in GAMES:
        raise hk.UsageError(f"give a --game, which is one of {' '.join(GAMES.values())}")
    if saved and saved != game:
        raise hk.UsageError(f"this run plays {saved}: leave out --game")
    torch.set_num_threads(1)

    totals: dict[str, Any] = {}
    if args.evaluate:
        folder = Path(args.evaluate)
    else:
        training = Atari(game, [args.seed, 0], by_life=True, sideways=args.sideways)
        folder, totals = hk.train(args, training)  # type: ignore[arg-type]
    test = Atari(game, [args.seed, 1], by_life=False, sideways=args.sideways)
    results, policy = {"game": game, "eval_episodes": args.eval_episodes}, hk.load_policy(folder)
    for name, epsilon in {"eval": SCORING_EPSILON, "random": 1}.items():
        scores = score(test, policy, args.eval_episodes, epsilon)
        mean, error = np.mean(scores), np.std(scores) / max(len(scores) - 1, 1) ** 0.5
        print(f"{name}_return: {mean:.1f} +- {error:.1f} (standard error) over {len(scores)} games")
        results |= {f"{name}_return": mean, f"{name}_error": error}
        results.setdefault("scores", scores)
    if not args.evaluate:
        hk.save_file(folder / "results.json", results | totals)
    print(f"Run folder: {folder}")


if __name__ == "__main__":
    with hk.plain_errors():
        main(sys.argv[1:])
