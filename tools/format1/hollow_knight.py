"""Format 1 of dqn_hollow_knight.py, whose checkpoint held the replay as a ring of rows."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING:
    from dqn_hollow_knight import Agent, Fight

DROPPED = ["priority", "reward_power", "optimism", "noise", "start_e", "exploration_fraction"]
DROPPED += ["classic", "calibrate"]
ACTS_THEN = 11  # the length of the full list, which has since grown at its end
ROUNDING = 1e-4  # a reward smaller than this is what float32 left over

Saved = dict[str, Any]  # what a torch file holds, or a part of that
Shape = tuple[list[list[str]], int]  # an Agent's arguments: its controls and its channels


def recipes(saved: Saved) -> list[str]:
    """The recipe that has this file's network, which has left the script."""
    is_classic = saved["settings"].get("classic", True)
    return ["row_network" if is_classic else "stacked_network"]


def plain_rewards(sums: np.ndarray, settings: Saved) -> np.ndarray:
    """Each step's own reward. A row held a discounted sum of n, each raised to a power."""
    n = settings["n_step"]
    power = settings.get("reward_power", 1) or 1
    discounts = settings["gamma"] ** np.arange(1, n)
    rewards = np.zeros(len(sums) + n)  # nothing is paid after the last step
    for now in reversed(range(len(sums))):
        rewards[now] = sums[now] - discounts @ rewards[now + 1 : now + n]
    rewards[np.abs(rewards) < ROUNDING] = 0
    rewards = np.sign(rewards) * np.abs(rewards) ** (1 / power)
    return rewards[: len(sums)]


def fights(ring: Saved, settings: Saved, script: ModuleType) -> Iterator[Fight]:
    """The fights in the ring, oldest first. The first may have lost its beginning."""
    size = len(ring["age"])
    acts = script.ACTS[settings["actions"]]
    order = np.arange(ring["added"] - size, ring["added"]) % max(size, 1)
    starts = np.flatnonzero(ring["age"].numpy()[order] == 0)
    for rows in np.split(order, starts):
        steps = rows[:-1]  # the last row has only a frame
        if len(steps) == 0:
            continue
        actions = ring["action"][steps].tolist()
        buttons = [f"{script.MOVES[move]} {acts[act]}".strip() for move, act in actions]
        rewards = plain_rewards(ring["reward"][steps].numpy(), settings)
        ended = bool(ring["discount"][steps[-1]] == 0)
        won = ended and rewards[-2:].sum() > 0
        frames = ring["frame"][rows].numpy()
        yield script.Fight(frames, np.array(buttons), rewards, ended, won)


def write_fights(all_fights: Iterator[Fight], folder: Path, task: str) -> None:
    """Give each fight a file, which appears only once it is whole. Existing files stay."""
    folder.mkdir(exist_ok=True)
    draft = folder / "upgrade.partial"
    for number, fight in enumerate(all_fights):
        path = folder / f"{number:019}.npz"
        if not path.exists():
            with draft.open("wb") as file:
                np.savez_compressed(file, task=task, **fight._asdict())
            draft.replace(path)


def settings_of(old: Saved) -> Saved:
    """An old file's flags, as today's script has them."""
    kept = {key: value for key, value in old["settings"].items() if key not in DROPPED}
    return {"hours": None, "mirror": 0.0} | kept


def shape_of(settings: Saved, script: ModuleType) -> Shape:
    """The controls and the width that the run's network had."""
    acts = script.ACTS[settings["actions"]][:ACTS_THEN]
    return [script.MOVES, acts], settings["channels"]


def agent_from(weights: Saved, holder: Saved, shape: Shape, script: ModuleType) -> Agent:
    """Today's agent with these weights, and with the scenery in `holder` if there is any."""
    agent = script.Agent(*shape)
    agent.network.load_state_dict(weights)
    agent.scenery[:] = holder.get("scenery", torch.zeros(()))
    return agent


def upgrade_policy(old: Saved, script: ModuleType) -> Saved:
    """Today's policy.pt, which gives the same actions."""
    shape = shape_of(old["settings"], script)
    agent = agent_from(old["q"], old, shape, script)
    return {"settings": settings_of(old), "shape": shape, **script.snapshot({"policy": agent})}


def upgrade_checkpoint(old: Saved, script: ModuleType, folder: Path) -> Saved:
    """Today's checkpoint.pt. Its replay is written to the run's `fights` folder."""
    old_settings = old["settings"]
    shape = shape_of(old_settings, script)
    parts = old["parts"]
    ring = parts["replay"]
    networks = {
        "online": agent_from(parts["online"], {}, shape, script).network,
        "player": agent_from(parts["target"], ring, shape, script),
        "policy": agent_from(parts["best"], ring, shape, script),
    }
    state = {"progress": 0.0} | old["state"]
    state["best_return"] = state["best_return"] or 0.0
    new = {"settings": settings_of(old), "state": state, **script.snapshot(networks)}
    optimizer = "Adam" if old_settings.get("classic", True) else "Muon"
    new["parts"][optimizer] = parts["adam"]
    task = "practice" if old_settings["practice"] else "hollow-knight"
    write_fights(fights(ring, old_settings, script), folder / "fights", task)
    return new


def upgrade(old: Saved, script: ModuleType, folder: Path, allowed: bool) -> Saved:
    """The content of each old file, by its name, as today's script reads it."""
    new = {}
    if "policy.pt" in old:
        new["policy.pt"] = upgrade_policy(old["policy.pt"], script)
    if "checkpoint.pt" in old:
        new["checkpoint.pt"] = upgrade_checkpoint(old["checkpoint.pt"], script, folder)
    return new
