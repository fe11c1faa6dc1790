"""Format 1 of dqn_btc.py, as both releases wrote it. It goes by way of format 2."""

import math
import runpy
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch

FORMAT2 = runpy.run_path(str(Path(__file__).parent.parent / "format2/btc.py"))
# What a run that is older than a flag did.
LATER_FLAGS = {"short": False, "borrow_rate": 0.05, "features": [], "start": None, "end": None}
GONE_FLAGS = ["predict", "last_train_share"]

Saved = dict[str, Any]  # what a torch file holds, or a part of that


def settings_of(old: Saved) -> Saved:
    """An old file's flags, as format 2 had them."""
    settings = LATER_FLAGS | old["settings"] | {"split": []}
    if settings["data"]:
        settings["interval"] = None  # it had no effect on a file
    return {key: value for key, value in settings.items() if key not in GONE_FLAGS}


def renamed(weights: Saved, prefix: str = "") -> Saved:
    """The weights under format 2's names, in which the layers belong to `network`."""
    new = {}
    for key, value in weights.items():
        name = key if key in ("mean", "std") else f"network.{key}"
        new[prefix + name] = value
    return new


def checkpoint_of_format_2(old: Saved) -> Saved:
    """The checkpoint in format 2, or as much of it as that format's converter reads."""
    saved = old["state"]["candles"]
    rows = torch.tensor(np.column_stack([saved["us"], *saved["columns"].values()]))
    candles = {"source": saved["source"], "names": ["time", *saved["columns"]], "rows": rows}
    parts = {"candles": candles}
    for fold in range(old["settings"]["folds"] + 1):
        was = old["parts"][f"agent{fold}"]
        epoch, epsilon, score = was["progress"]
        if score is None:
            agent = renamed(was["online"], "online.")
            score = -math.inf
        else:
            agent = renamed(was["best"], "best.")
        parts[f"agent{fold}"] = agent | {"_extra_state": (None, epoch, epsilon, score)}
    state = {key: old["state"][key] for key in ("steps", "updates")}
    return {"settings": settings_of(old), "state": state, "parts": parts}


def suspects_in(checkpoint: Saved, script: ModuleType) -> list[str]:
    """The inputs that seem to know the future, for which format 1 did not look."""
    candles = checkpoint["parts"]["candles"]
    _, (market,) = FORMAT2["stored_markets"](candles, checkpoint["settings"], script)
    holding = np.ones(len(market.candles) - 1, int)
    return script.find_suspects([script.open_account(market, 1, holding)])


def upgrade(old: Saved, script: ModuleType, folder: Path, allowed: bool) -> Saved:
    """The content of each old file, by its name, as today's script reads it."""
    new = {}
    suspects = []
    if "checkpoint.pt" in old:
        checkpoint = checkpoint_of_format_2(old["checkpoint.pt"])
        suspects = suspects_in(checkpoint, script)
        new["checkpoint.pt"] = FORMAT2["upgrade_checkpoint"](checkpoint, script)
    if "policy.pt" in old:
        was = old["policy.pt"]
        policy = {
            "settings": settings_of(was),
            "features": was["features"],
            "suspects": suspects,
            "until": was["trained_until"],
            "bar": str(pd.Timedelta(seconds=was["bar_seconds"])),
            "simulated": was["simulated"],
            "parts": {"policy": renamed(was["q"])},
        }
        new["policy.pt"] = FORMAT2["upgrade_policy"](policy, script)
    return new
