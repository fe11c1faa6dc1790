"""maddpg_mpe.py's runs of format 1."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch

GONE = ["features", "others_scale"]


def recipes(saved: dict) -> list[str]:
    return ["nearby"] if saved["settings"].get("features") == "nearby" else []


def new_settings(old: dict) -> dict:
    settings = {"share_weights": False, "random_fraction": 0.0} | old
    if ":" not in old["env_id"]:
        settings["env_id"] = re.sub(r"_v\d+$", "", old["env_id"])
    return {key: value for key, value in settings.items() if key not in GONE}


def new_agent(old: dict, script: Any) -> Any:
    action = {"kind": old["kind"], "low": old["low"], "high": old["high"], "dtype": old["dtype"]}
    if old["kind"] == "discrete":
        action |= {"high": old["action_size"], "dtype": "int64"}
    elif old["kind"] == "force":
        action |= {"low": [], "high": []}
    sight = {"layout": old.get("layout"), "mask_in_info": old.get("mask_in_info", False)}
    return script.Agent(old["name"], old["obs_size"], old["action_size"], **action, **sight)


def load_team(team: Any, weights: dict) -> Any:
    """A team that saw raw observations gets statistics that leave them as they are, for good."""
    team.see.var.fill_(1)
    team.see.count.fill_(1e20)
    team.see.limit.fill_(5 if "features.mean" in weights else math.inf)
    return load(team, weights, {"net.": "actors.", "features.": "see."})


def load(module: Any, weights: dict, prefixes: dict[str, str]) -> Any:
    renamed = {
        new + key.removeprefix(old): value
        for old, new in prefixes.items()
        for key, value in weights.items()
        if key.startswith(old)
    }
    module.load_state_dict(module.state_dict() | renamed)
    if any(name not in renamed for name, _ in module.named_parameters()):
        raise ValueError("its network is not the released one")
    return module.eval()


def new_team(old: dict, agents: list, script: Any) -> Any:
    share, features = old.get("options", (False, "raw"))
    if (features == "nearby") != hasattr(script, "Nearby"):
        raise ValueError("only one of its two teams has --features nearby")
    team = script.Team(agents, old["seats"], old["hidden_size"], share)
    return load_team(team, old["weights"])


def new_players(weights: dict, best: Any, settings: dict, script: Any) -> Any:
    actors = {key.removeprefix("actors."): x for key, x in weights.items() if "actors." in key}
    team = load_team(script.Team(best.team.agents, **best.team.plan), actors)
    critics = script.Critics(team, settings["hidden_size"], settings["critic"] == "central")
    load(critics, weights, {"critics.net.": "net.", "critics.encode.": "encode."})
    return script.Players(team, best.opponents, critics).eval()


def new_replay(old: dict, team: Any, script: Any) -> list:
    """Masks leave the tail of the observations. The critics' units stay the game's own."""
    obs_width, action_width = script.widths(team.agents)
    used = torch.arange(action_width) < torch.tensor([[a.action_size] for a in team.agents])

    def view(obs: torch.Tensor) -> tuple:
        flags = obs[..., obs_width:] if obs.shape[2] > obs_width else obs.new_ones(len(obs), 1, 1)
        return obs[..., :obs_width].clone(), used & (flags > 0)

    centre = torch.zeros(len(team.seats)).double()
    paid = old["reward"].double(), old["discount"].double()
    units = centre, centre + 1, centre + math.inf
    return [*units, *view(old["obs"]), old["action"], *paid, *view(old["next_obs"])]


def players_of_game(settings: dict, script: Any) -> Any:
    """Without policy.pt, only the environment can describe the agents."""
    flags = [f"--{key.replace('_', '-')}={settings[key]}" for key in ("env_id", "opponent")]
    flags += ["--team", *settings["team"]] if settings["team"] else []
    args = script.parse_args([*flags, "--env-kwargs", json.dumps(settings["env_kwargs"])])
    args.env_id = settings["env_id"]  # as it was typed, even if that is a module of mpe2
    agents = script.describe_agents(args)
    seats, opponents = script.pick_sides(args, agents)
    team = script.Team(agents, seats, settings["hidden_size"], settings["share_weights"])
    return script.Players(team, opponents)


def upgrade(old: dict, script: Any, folder: Path, allowed: bool) -> dict:
    new = {}
    if policy := old.get("policy.pt"):
        agents = [new_agent(agent, script) for agent in policy["actors"]["agents"]]
        team = new_team(policy["actors"], agents, script)
        opponents = script.Team(agents, [i for i in range(len(agents)) if i not in team.members])
        if policy.get("opponents"):
            opponents = new_team(policy["opponents"], agents, script)
        best = script.Players(team, opponents)
        about = {"settings": new_settings(policy["settings"]), **script.blueprint(best)}
        new["policy.pt"] = about | script.snapshot({"policy": best})
    elif not allowed:
        raise ValueError("without its policy.pt, its game must be imported: add --env-id")

    if checkpoint := old.get("checkpoint.pt"):
        settings, parts = new_settings(checkpoint["settings"]), checkpoint["parts"]
        best = best if policy else players_of_game(settings, script)
        team, opponents = best.team, best.opponents
        networks = {x: new_players(parts[x], best, settings, script) for x in ("online", "target")}
        kept = load_team(script.Team(team.agents, **team.plan), parts["best"])
        saved = script.snapshot(networks | {"policy": script.Players(kept, opponents)})
        saved["parts"] |= {
            "Adam": parts["adam"],
            "replay": new_replay(parts["replay"], team, script),
        }
        state, rows = checkpoint["state"], checkpoint["rows"]
        saved["state"] = {
            "steps": state["steps"],
            "updates": state["updates"],
            "progress": state.get("progress", state["steps"] / settings["total_timesteps"]),
            "checked_at": rows[-1]["step"] if rows else 0,
            "best_return": -math.inf if state["best_return"] is None else state["best_return"],
            "opponents": opponents.plan,
        }
        new["checkpoint.pt"] = {"settings": settings} | saved
    return new
