"""Runs of dqn_cartpole.py in format 1."""

from __future__ import annotations

import math
from argparse import Namespace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from dqn_cartpole import Agent

# What a run that is older than a flag did.
LATER_FLAGS = {"env_kwargs": {}, "reward_unit": 1.0, "check_episodes": 50, "eval_episodes": 100}
GONE_FLAGS = ["end_rate", "cut_returns", "explore_repeat", "masks"]
RENAMED = {"obs_mean": "mean", "obs_std": "std"}  # every other weight moves into `network`

Saved = dict[str, Any]  # what a torch file holds, or a part of that


def settings_of(old: Saved) -> Saved:
    """An old file's flags, as today's script has them."""
    settings = LATER_FLAGS | old["settings"]
    return {key: value for key, value in settings.items() if key not in GONE_FLAGS}


def agent_from(weights: Saved, script: ModuleType) -> Agent:
    """Today's agent with these weights, whose shapes give its sizes."""
    width, obs_size = weights["body.0.weight"].shape
    agent = script.Agent(obs_size, len(weights["head.bias"]), width)
    renamed = {RENAMED.get(key, f"network.{key}"): value for key, value in weights.items()}
    agent.load_state_dict(renamed)
    return agent


def spaces_of(policy: Saved, settings: Saved, script: ModuleType, allowed: bool) -> Saved:
    """The layouts of observations and actions. If they were encoded, the task must be made."""
    if not policy.get("encoded"):
        first = policy["first_action"]
        return {"obs": None, "action": (first, first + policy["shape"][1])}
    if not allowed:
        raise ValueError(f"only its task knows its spaces: add --env-id {settings['env_id']!r}")
    with script.make_env(Namespace(**settings)) as env:
        obs_space = env.observation_space
        action_space = env.action_space
    return {"obs": script.layout_of(obs_space), "action": script.layout_of(action_space)}


def upgrade_policy(old: Saved, script: ModuleType, allowed: bool) -> Saved:
    """Today's policy.pt, which gives the same actions."""
    settings = settings_of(old)
    spaces = spaces_of(old, settings, script, allowed)
    saved = script.snapshot({"policy": agent_from(old["q"], script)})
    return {"settings": settings, **saved, "shape": old["shape"], "spaces": spaces}


def state_of(checkpoint: Saved) -> Saved:
    """How far the run had got, under today's names."""
    state = checkpoint["state"]
    was_checked = state["best_return"] is not None
    return {
        "steps": state["steps"],
        "updates": state["updates"],
        "epsilon": state["epsilon"],
        "unit": state.get("unit", 1.0) or 0,
        "checked_at": checkpoint["rows"][-1]["step"] if was_checked else 0,
        "best": state["best_return"] if was_checked else -math.inf,
        "spread": state.get("best_spread", 0),
    }


def upgrade_checkpoint(old: Saved, script: ModuleType) -> Saved:
    """Today's checkpoint.pt. If its replay had no masks, every action counts as legal."""
    settings = settings_of(old)
    parts = old["parts"]
    agents = {
        "online": agent_from(parts["online"], script),
        "target": agent_from(parts["target"], script),
        "policy": agent_from(parts["best"], script),
    }
    num_rows = len(parts["replay"]["obs"])
    num_actions = len(parts["online"]["head.bias"])
    legal = torch.ones(num_rows, num_actions).bool()
    saved = script.snapshot(agents)
    saved["parts"]["Adam"] = parts["adam"]
    saved["parts"]["replay"] = {"next_mask": legal} | parts["replay"]
    return {"settings": settings, **saved, "state": state_of(old)}


def upgrade(old: Saved, script: ModuleType, folder: Path, allowed: bool) -> Saved:
    """The content of each old file, by its name, as today's script reads it."""
    new = {}
    if "policy.pt" in old:
        new["policy.pt"] = upgrade_policy(old["policy.pt"], script, allowed)
    if "checkpoint.pt" in old:
        new["checkpoint.pt"] = upgrade_checkpoint(old["checkpoint.pt"], script)
    return new
