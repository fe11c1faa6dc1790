"""The agent of dqn_hollow_knight.py on a game that we did not write: Atari Boxing.

    pip install ale-py
    python benchmarks/hollow_knight_boxing.py --total-timesteps 100000

It takes the script's learning flags. The move head picks one of 9 directions, and the act head
whether to punch. As in the Atari 100k benchmark, a step is 4 frames and actions do not stick. Each
bout starts with up to 30 idle frames. The score is punches landed minus punches taken.

The network keeps horizontal detail, and a punch needs vertical aim. With --sideways, the agent is
shown only the ring, turned on its side.
"""

import argparse
import sys
from pathlib import Path

import ale_py
import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import dqn_hollow_knight as hk

DIRECTIONS = ["", "UP", "DOWN", "LEFT", "RIGHT", "UPLEFT", "UPRIGHT", "DOWNLEFT", "DOWNRIGHT"]


class Boxing:
    """What `train` and `evaluate` use of a `BossFight`."""

    name, branches, reward_delay = "boxing", [len(DIRECTIONS), 2], 0

    def __init__(self, seed: list[int], sideways: bool) -> None:
        env = ale_py.AtariEnv("boxing", frameskip=1, repeat_action_probability=0)
        self.rng = np.random.default_rng(seed)
        env.reset(seed=int(self.rng.integers(2**31)))
        self.ale = env.ale
        self.score, self.sideways = 0.0, sideways

    def observe(self) -> np.ndarray:
        screen = self.ale.getScreenRGB()
        return hk.observe(screen[30:182, 24:136].swapaxes(0, 1) if self.sideways else screen)

    def reset(self) -> np.ndarray:
        self.ale.reset_game()
        self.score = sum(self.ale.act(ale_py.Action.NOOP) for _ in range(self.rng.integers(1, 31)))
        return self.observe()

    def step(self, action: hk.Action) -> tuple[np.ndarray, float, bool]:
        name = DIRECTIONS[action[0]] + "FIRE" * action[1] or "NOOP"
        reward = sum(self.ale.act(getattr(ale_py.Action, name)) for _ in range(4))
        self.score += reward
        return self.observe(), float(reward), self.ale.game_over()

    def stop(self) -> bool:
        return self.score > 0


def run(args: argparse.Namespace, sideways: bool) -> None:
    training, test = (Boxing([args.seed, stream], sideways) for stream in (0, 1))
    folder, totals = hk.train(args, training)  # type: ignore[arg-type]
    rng = np.random.default_rng(args.seed)
    players = {
        "random": lambda obs: tuple(rng.integers(Boxing.branches)),
        "agent": hk.load_policy(folder),
    }
    for name, policy in players.items():
        bouts = [hk.play(test, policy) for _ in range(args.eval_episodes)]  # type: ignore[arg-type]
        scores = [sum(bout.rewards) for bout in bouts if bout]
        mean, error = np.mean(scores), np.std(scores) / len(scores) ** 0.5
        print(f"{name}: {mean:.1f} +- {error:.1f} (standard error) over {len(scores)} bouts")
    hk.save_file(folder / "results.json", {"eval_return": mean, "scores": scores, **totals})


if __name__ == "__main__":
    torch.set_num_threads(1)
    with hk.plain_errors():
        flags = [word for word in sys.argv[1:] if word != "--sideways"]
        run(hk.parse_args(flags), "--sideways" in sys.argv)
