"""Format 1 of dqn_btc.py, as both releases wrote it. It goes by way of format 2."""

import math
import runpy
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

FORMAT2 = runpy.run_path(str(Path(__file__).parent.parent / "format2/btc.py"))
LATER_FLAGS = {"short": False, "borrow_rate": 0.05, "features": [], "start": None, "end": None}


def settings_of(old: dict) -> dict:
    settings = LATER_FLAGS | old["settings"] | {"split": []}
    if settings["data"]:
        settings["interval"] = None  # it had no effect on a file
    return {key: x for key, x in settings.items() if key not in ("predict", "last_train_share")}


def renamed(weights: dict, prefix: str = "") -> dict:
    """The layers were the model's own, and not its network's."""
    new = {}
    for key, value in weights.items():
        new[prefix + (key if key in ("mean", "std") else f"network.{key}")] = value
    return new


def checkpoint_of_format_2(old: dict) -> dict:
    """As much of it as the next step reads."""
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


def suspects_in(checkpoint: dict, script: Any) -> list[str]:
    """Format 1 did not look for inputs that know the future."""
    candles = checkpoint["parts"]["candles"]
    _, (market,) = FORMAT2["stored_markets"](candles, checkpoint["settings"], script)
    holding = np.ones(len(market.candles) - 1, int)
    return script.find_suspects([script.open_account(market, 1, holding)])


def upgrade(old: dict, script: Any, folder: Path, allowed: bool) -> dict:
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
