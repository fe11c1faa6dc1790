"""Format 1 of dqn_hollow_knight.py, whose checkpoint held the replay as a ring of rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

DROPPED = ["priority", "reward_power", "optimism", "noise", "start_e", "exploration_fraction"]
DROPPED += ["classic", "calibrate"]
ACTS_THEN = 11  # the length of the full list, which has since grown at its end


def recipes(saved: dict[str, Any]) -> list[str]:
    return ["row_network" if saved["settings"].get("classic", True) else "stacked_network"]


def plain_rewards(sums: np.ndarray, settings: dict[str, Any]) -> np.ndarray:
    """Each row held a discounted sum of n rewards, each of them raised to a power."""
    n, power = settings["n_step"], settings.get("reward_power", 1) or 1
    later, rewards = settings["gamma"] ** np.arange(1, n), np.zeros(len(sums) + n)
    for now in reversed(range(len(sums))):
        rewards[now] = sums[now] - later @ rewards[now + 1 : now + n]
    rewards[np.abs(rewards) < 1e-4] = 0  # what float32 left over
    return (np.sign(rewards) * np.abs(rewards) ** (1 / power))[: len(sums)]


def fights(ring: dict[str, Any], settings: dict[str, Any], script: Any) -> Iterator[Any]:
    """Oldest first. The first may have lost its beginning."""
    size, acts = len(ring["age"]), script.ACTS[settings["actions"]]
    order = np.arange(ring["added"] - size, ring["added"]) % max(size, 1)
    for rows in np.split(order, np.flatnonzero(ring["age"].numpy()[order] == 0)):
        if len(steps := rows[:-1]):  # the last row has only a frame
            actions = ring["action"][steps].tolist()
            buttons = [f"{script.MOVES[move]} {acts[act]}".strip() for move, act in actions]
            rewards = plain_rewards(ring["reward"][steps].numpy(), settings)
            ended = bool(ring["discount"][steps[-1]] == 0)
            won = ended and rewards[-2:].sum() > 0
            frames = ring["frame"][rows].numpy()
            yield script.Fight(frames, np.array(buttons), rewards, ended, won)


def write_fights(all_fights: Iterator[Any], folder: Path, task: str) -> None:
    folder.mkdir(exist_ok=True)
    for number, fight in enumerate(all_fights):
        path, draft = folder / f"{number:019}.npz", folder / "upgrade.partial"
        if not path.exists():
            with draft.open("wb") as file:
                np.savez_compressed(file, task=task, **fight._asdict())
            draft.replace(path)


def upgrade(old: dict[str, Any], script: Any, folder: Path, allowed: bool) -> dict[str, Any]:
    def agent(weights: dict, holder: dict) -> Any:
        built = script.Agent(*shape)
        built.network.load_state_dict(weights)
        built.scenery[:] = holder.get("scenery", torch.zeros(()))
        return built

    new = {}
    for name, content in old.items():
        was = content["settings"]
        settings = {key: x for key, x in was.items() if key not in DROPPED}
        settings = {"hours": None, "mirror": 0.0} | settings
        shape = [script.MOVES, script.ACTS[was["actions"]][:ACTS_THEN]], was["channels"]
        if name == "policy.pt":
            parts = {"policy": agent(content["q"], content)}
            new[name] = {"settings": settings, "shape": shape, **script.snapshot(parts)}
            continue
        saved, state = content["parts"], {"progress": 0.0} | content["state"]
        parts = {
            "online": agent(saved["online"], {}).network,
            "player": agent(saved["target"], saved["replay"]),
            "policy": agent(saved["best"], saved["replay"]),
        }
        state["best_return"] = state["best_return"] or 0.0
        new[name] = {"settings": settings, "state": state, **script.snapshot(parts)}
        new[name]["parts"]["Adam" if was.get("classic", True) else "Muon"] = saved["adam"]
        task = "practice" if was["practice"] else "hollow-knight"
        write_fights(fights(saved["replay"], was, script), folder / "fights", task)
    return new
