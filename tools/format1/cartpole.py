"""Runs of dqn_cartpole.py in format 1."""

import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

# What a run that is older than a flag did.
LATER_FLAGS = {"env_kwargs": {}, "reward_unit": 1.0, "check_episodes": 50, "eval_episodes": 100}
GONE_FLAGS = ["end_rate", "cut_returns", "explore_repeat", "masks"]


def agent_from(weights: dict, script: Any) -> Any:
    width, obs_size = weights["body.0.weight"].shape
    agent = script.Agent(obs_size, len(weights["head.bias"]), width)
    renamed = {"obs_mean": "mean", "obs_std": "std"}
    agent.load_state_dict({renamed.get(key, f"network.{key}"): x for key, x in weights.items()})
    return agent


def spaces_of(policy: dict, settings: dict, script: Any, allowed: bool) -> dict:
    if not policy.get("encoded"):
        first = policy["first_action"]
        return {"obs": None, "action": (first, first + policy["shape"][1])}
    if not allowed:
        raise ValueError(f"only its task knows its spaces: add --env-id {settings['env_id']!r}")
    with script.make_env(Namespace(**settings)) as env:
        sees, does = env.observation_space, env.action_space
    return {"obs": script.layout_of(sees), "action": script.layout_of(does)}


def upgrade(old: dict, script: Any, folder: Path, allowed: bool) -> dict:
    new = {}
    for name, content in old.items():
        settings = LATER_FLAGS | content["settings"]
        new[name] = {"settings": {k: x for k, x in settings.items() if k not in GONE_FLAGS}}

    if policy := old.get("policy.pt"):
        spaces = spaces_of(policy, new["policy.pt"]["settings"], script, allowed)
        new["policy.pt"] |= script.snapshot({"policy": agent_from(policy["q"], script)})
        new["policy.pt"] |= {"shape": policy["shape"], "spaces": spaces}

    if checkpoint := old.get("checkpoint.pt"):
        parts, state = checkpoint["parts"], checkpoint["state"]
        was_checked = state["best_return"] is not None
        names = {"online": "online", "target": "target", "policy": "best"}
        agents = {key: agent_from(parts[name], script) for key, name in names.items()}
        legal = torch.ones(len(parts["replay"]["obs"]), len(parts["online"]["head.bias"])).bool()
        new["checkpoint.pt"] |= script.snapshot(agents)
        new["checkpoint.pt"]["parts"]["Adam"] = parts["adam"]
        new["checkpoint.pt"]["parts"]["replay"] = {"next_mask": legal} | parts["replay"]
        new["checkpoint.pt"]["state"] = {
            **{key: state[key] for key in ("steps", "updates", "epsilon")},
            "unit": state.get("unit", 1.0) or 0,
            "checked_at": checkpoint["rows"][-1]["step"] if was_checked else 0,
            "best": state["best_return"] if was_checked else -math.inf,
            "spread": state.get("best_spread", 0),
        }
    return new
