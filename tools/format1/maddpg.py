"""maddpg_mpe.py's runs of format 1."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from maddpg_mpe import Agent, Players, Team

GONE_FLAGS = ["features", "others_scale"]
FROZEN_COUNT = 1e20  # statistics of this many observations are moved by no new one
FEATURE_LIMIT = 5  # format 1 clipped standardised features here

Saved = dict[str, Any]  # what a torch file holds, or a part of that


def recipes(saved: Saved) -> list[str]:
    """The recipe for --features nearby, which has left the script, if the run used it."""
    return ["nearby"] if saved["settings"].get("features") == "nearby" else []


def new_settings(old: Saved) -> Saved:
    """Today's flags, in which a built-in game's name has no version."""
    settings = {"share_weights": False, "random_fraction": 0.0} | old
    if ":" not in old["env_id"]:
        settings["env_id"] = re.sub(r"_v\d+$", "", old["env_id"])
    return {key: value for key, value in settings.items() if key not in GONE_FLAGS}


def new_agent(old: Saved, script: ModuleType) -> Agent:
    """Today's record of one agent's spaces."""
    action = {"kind": old["kind"], "low": old["low"], "high": old["high"], "dtype": old["dtype"]}
    if old["kind"] == "discrete":
        action |= {"high": old["action_size"], "dtype": "int64"}
    elif old["kind"] == "force":
        action |= {"low": [], "high": []}
    sight = {"layout": old.get("layout"), "mask_in_info": old.get("mask_in_info", False)}
    return script.Agent(old["name"], old["obs_size"], old["action_size"], **action, **sight)


def load_team(team: Team, weights: Saved) -> Team:
    """The team with these weights. Observations that it saw raw stay raw, for good."""
    team.see.var.fill_(1)
    team.see.count.fill_(FROZEN_COUNT)
    team.see.limit.fill_(FEATURE_LIMIT if "features.mean" in weights else math.inf)
    load(team, weights, {"net.": "actors.", "features.": "see."})
    return team


def load(module: nn.Module, weights: Saved, prefixes: dict[str, str]) -> None:
    """Load weights with each old prefix changed to its new one. They must fill every parameter."""
    renamed = {}
    for old, new in prefixes.items():
        for key, value in weights.items():
            if key.startswith(old):
                renamed[new + key.removeprefix(old)] = value
    module.load_state_dict(module.state_dict() | renamed)
    if any(name not in renamed for name, _ in module.named_parameters()):
        raise ValueError("its network is not the released one")
    module.eval()


def new_team(old: Saved, agents: list[Agent], script: ModuleType) -> Team:
    """Today's team for one side of an old policy.pt."""
    share, features = old.get("options", (False, "raw"))
    if (features == "nearby") != hasattr(script, "Nearby"):
        raise ValueError("only one of its two teams has --features nearby")
    team = script.Team(agents, old["seats"], old["hidden_size"], share)
    return load_team(team, old["weights"])


def new_players(weights: Saved, best: Players, settings: Saved, script: ModuleType) -> Players:
    """A checkpoint's actors and critics, in the seats of `best` and against its opponents."""
    actors = {key.removeprefix("actors."): x for key, x in weights.items() if "actors." in key}
    team = load_team(script.Team(best.team.agents, **best.team.plan), actors)
    critics = script.Critics(team, settings["hidden_size"], settings["critic"] == "central")
    load(critics, weights, {"critics.net.": "net.", "critics.encode.": "encode."})
    return script.Players(team, best.opponents, critics).eval()


def split_masks(obs: Tensor, team: Team, script: ModuleType) -> tuple[Tensor, Tensor]:
    """The observations alone, and the legal actions, which format 1 kept in their tail."""
    obs_width, action_width = script.widths(team.agents)
    action_sizes = torch.tensor([[agent.action_size] for agent in team.agents])
    used = torch.arange(action_width) < action_sizes  # (agents, action_width)
    has_masks = obs.shape[2] > obs_width
    flags = obs[..., obs_width:] if has_masks else obs.new_ones(len(obs), 1, 1)
    return obs[..., :obs_width].clone(), used & (flags > 0)


def new_replay(old: Saved, team: Team, script: ModuleType) -> list[Tensor]:
    """Today's replay: the critics' units, which stay the game's own, and then the columns."""
    zeros = torch.zeros(len(team.seats)).double()
    units = [zeros, zeros + 1, zeros + math.inf]  # centre 0 and unit 1, never refitted
    obs, legal = split_masks(old["obs"], team, script)
    next_obs, next_legal = split_masks(old["next_obs"], team, script)
    reward = old["reward"].double()
    discount = old["discount"].double()
    return [*units, obs, legal, old["action"], reward, discount, next_obs, next_legal]


def players_of_game(settings: Saved, script: ModuleType) -> Players:
    """Untrained players in the run's seats. Without policy.pt, only the game can describe them."""
    flags = [f"--env-id={settings['env_id']}", f"--opponent={settings['opponent']}"]
    if settings["team"]:
        flags += ["--team", *settings["team"]]
    args = script.parse_args([*flags, "--env-kwargs", json.dumps(settings["env_kwargs"])])
    args.env_id = settings["env_id"]  # as it was typed, even if that is a module of mpe2
    agents = script.describe_agents(args)
    seats, opponents = script.pick_sides(args, agents)
    team = script.Team(agents, seats, settings["hidden_size"], settings["share_weights"])
    return script.Players(team, opponents)


def players_of_policy(policy: Saved, script: ModuleType) -> Players:
    """The team in an old policy.pt, and its opponents, which act at random unless it has them."""
    agents = [new_agent(agent, script) for agent in policy["actors"]["agents"]]
    team = new_team(policy["actors"], agents, script)
    other_seats = [seat for seat in range(len(agents)) if seat not in team.members]
    opponents = script.Team(agents, other_seats)
    if policy.get("opponents"):
        opponents = new_team(policy["opponents"], agents, script)
    return script.Players(team, opponents)


def new_state(checkpoint: Saved, opponents: Team) -> Saved:
    """How far the run had got, under today's names."""
    state = checkpoint["state"]
    rows = checkpoint["rows"]
    share_of_steps = state["steps"] / checkpoint["settings"]["total_timesteps"]
    return {
        "steps": state["steps"],
        "updates": state["updates"],
        "progress": state.get("progress", share_of_steps),
        "checked_at": rows[-1]["step"] if rows else 0,
        "best_return": -math.inf if state["best_return"] is None else state["best_return"],
        "opponents": opponents.plan,
    }


def upgrade_checkpoint(old: Saved, best: Players, script: ModuleType) -> Saved:
    """Today's checkpoint.pt. It takes from `best` the seats and the opponents, which it lacked."""
    settings = new_settings(old["settings"])
    parts = old["parts"]
    online = new_players(parts["online"], best, settings, script)
    target = new_players(parts["target"], best, settings, script)
    kept_team = load_team(script.Team(best.team.agents, **best.team.plan), parts["best"])
    policy = script.Players(kept_team, best.opponents)
    saved = script.snapshot({"online": online, "target": target, "policy": policy})
    saved["parts"]["Adam"] = parts["adam"]
    saved["parts"]["replay"] = new_replay(parts["replay"], best.team, script)
    return {"settings": settings, **saved, "state": new_state(old, best.opponents)}


def upgrade(old: Saved, script: ModuleType, folder: Path, allowed: bool) -> Saved:
    """The content of each old file, by its name, as today's script reads it."""
    new = {}
    if "policy.pt" in old:
        best = players_of_policy(old["policy.pt"], script)
        about = {"settings": new_settings(old["policy.pt"]["settings"]), **script.blueprint(best)}
        new["policy.pt"] = about | script.snapshot({"policy": best})
    elif not allowed:
        raise ValueError("without its policy.pt, its game must be imported: add --env-id")

    if "checkpoint.pt" in old:
        checkpoint = old["checkpoint.pt"]
        if "policy.pt" not in old:
            best = players_of_game(new_settings(checkpoint["settings"]), script)
        new["checkpoint.pt"] = upgrade_checkpoint(checkpoint, best, script)
    return new
