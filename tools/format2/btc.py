"""Format 2 of dqn_btc.py. Its ensemble becomes one wide network that gives the same actions."""

from __future__ import annotations

import hashlib
import math
from argparse import Namespace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING:
    from dqn_btc import Agent, Market, StoredCandles

RELEASED = ["367562699dbdccbb", "d378321b0fd026af"]  # how the SHA-256 of each such script starts
DIGEST_LENGTH = 16  # the hex digits in each of those
GONE_FLAGS = ["num_envs", "ensemble", "start_e", "end_e"]
EDITED = "it is a run of an edited copy, and opens with that copy, which is its script.py"

Saved = dict[str, Any]  # what a torch file holds, or a part of that


def settings_of(old: Saved) -> Saved:
    """Today's flags. The old --buffer-size counted steps of exploration, and not bars."""
    settings = {key: value for key, value in old.items() if key not in GONE_FLAGS}
    settings["hidden_size"] *= old["ensemble"]
    settings["buffer_size"] = None
    for key in "data", "symbol":
        settings[key] = [old[key]] if old[key] else None
    return settings


def agent_state(old: Saved) -> Saved:
    """The members side by side, with their mean as the output and a linear part of 0."""
    first, middle, last = (old[f"network.weights.{i}"] for i in range(3))  # (members, ins, outs)
    biases = [old[f"network.biases.{i}"] for i in range(3)]  # (members, 1, outs)
    first = torch.cat(list(first), dim=1).T  # (members * outs, ins)
    first_bias = biases[0].flatten() - first[:, -1]
    first[:, -1] *= 2  # with the line above, since the last input was 2 * position - 1
    return {
        "mean": old["mean"],
        "std": old["std"],
        "weights": torch.zeros_like(old["mean"]),
        "drift": torch.zeros(()),
        "fill_cost": torch.zeros(()),
        "gates": torch.ones_like(old["mean"]),
        "network.body.0.weight": first,
        "network.body.0.bias": first_bias,
        "network.body.2.weight": torch.block_diag(*middle).T,
        "network.body.2.bias": biases[1].flatten(),
        "network.head.weight": torch.cat(list(last)).T / len(last),
        "network.head.bias": biases[2].mean(dim=0).flatten(),
    }


def make_agent(weights: Saved, settings: Saved, script: ModuleType) -> Agent:
    """Today's agent, which acts as the ensemble with these weights did."""
    agent = script.Agent(Namespace(**settings), len(weights["mean"]))
    agent.load_state_dict(agent_state(weights))
    return agent


def stored_markets(
    candles: Saved, settings: Saved, script: ModuleType
) -> tuple[StoredCandles, list[Market]]:
    """The checkpoint's candles as today's part, and their market."""
    stored = script.StoredCandles({})
    stored.load_state_dict({candles["source"]: candles})
    costs = [settings[key] for key in ("fee", "slippage", "short", "borrow_rate")]
    markets = [script.Market(each, name, *costs) for name, each in stored.assets.items()]
    return stored, markets


def upgrade_checkpoint(old: Saved, script: ModuleType) -> Saved:
    """Each fold goes on from the weights that it traded with, and with a new optimiser."""
    settings = settings_of(old["settings"])
    args = Namespace(**settings, device="cpu")
    stored, markets = stored_markets(old["parts"]["candles"], settings, script)
    histories = [script.try_every_action(market) for market in markets]
    parts: dict[str, object] = {"candles": stored}
    epochs_done = []
    for fold, edge in enumerate(script.fold_edges(markets, args.folds)):
        was = old["parts"][f"agent{fold}"]
        _, epoch, _, best_score = was["_extra_state"]
        was_checked = best_score > -math.inf
        prefix = "best." if was_checked else "online."
        weights = {key.removeprefix(prefix): value for key, value in was.items()}
        learner = script.Learner(args, script.ReplayBuffer(histories, edge, None))
        learner.online.load_state_dict(agent_state(weights))
        learner.target.load_state_dict(agent_state(weights))
        parts[f"learner{fold}"] = learner
        parts[f"Adam{fold}"] = learner.optimizer
        epochs_done.append(epoch)
    parts["policy"] = learner.online  # the last fold's
    state = old["state"] | {"epochs_done": epochs_done}
    return {"settings": settings, "state": state, **script.snapshot(parts)}


def upgrade_policy(old: Saved, script: ModuleType) -> Saved:
    """Today's policy.pt, with the same actions and the same facts about its data."""
    settings = settings_of(old["settings"])
    new = {key: old[key] for key in script.DESCRIBED if key in old}  # an unfinished run has none
    agent = make_agent(old["parts"]["policy"], settings, script)
    return {"settings": settings, **new, **script.snapshot({"policy": agent})}


def refuse_edited(old: Saved, script: ModuleType, folder: Path) -> None:
    """Raise for an edited copy's run, known by its script.py or by its features."""
    if (folder / "script.py").exists():
        text = (folder / "script.py").read_text("utf-8").encode()
        digest = hashlib.sha256(text).hexdigest()
        if digest[:DIGEST_LENGTH] not in RELEASED and text != script.SOURCE:
            raise ValueError(EDITED)
    features = script.probe_features(old["settings"]["features"]).ravel()
    probe = old["probes"]["policy"][: len(features)]
    if not np.allclose(features, probe, atol=1e-3, equal_nan=True):
        raise ValueError(EDITED)


def upgrade(old: Saved, script: ModuleType, folder: Path, allowed: bool) -> Saved:
    """The content of each old file, by its name, as today's script reads it."""
    refuse_edited(next(iter(old.values())), script, folder)
    steps = {"checkpoint.pt": upgrade_checkpoint, "policy.pt": upgrade_policy}
    return {name: steps[name](content, script) for name, content in old.items()}
