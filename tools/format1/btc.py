"""Format 1 of dqn_btc.py, as both releases wrote it."""

import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

LATER_FLAGS = {"short": False, "borrow_rate": 0.05, "features": [], "start": None, "end": None}


def settings_of(old: dict) -> dict:
    settings = LATER_FLAGS | old["settings"] | {"split": []}
    if settings["data"]:
        settings["interval"] = None  # it had no effect on a file
    return {key: x for key, x in settings.items() if key not in ("predict", "last_train_share")}


def renamed(weights: dict) -> dict:
    return {key if key in ("mean", "std") else f"network.{key}": x for key, x in weights.items()}


def with_rewards(rows: torch.Tensor, market: Any, train_end: int, script: Any) -> torch.Tensor:
    """Release 9530d0b stored (bar, position, action), and worked the reward out later."""
    if rows.shape[1] == 4:
        return rows
    t, held, action = rows.numpy().T
    reward = market.reward(t, held, script.NEXT_POSITION[held, action])
    unit = max(market.move[: train_end - 1].std(), 1e-4)
    return torch.tensor(np.c_[rows, reward / unit]).float()


def upgrade_checkpoint(old: dict, script: Any) -> tuple[dict, list[str]]:
    """Returns it, and the suspect inputs among its candles."""
    args = Namespace(**settings_of(old), device="cpu")
    saved = old["state"]["candles"]
    times = pd.to_datetime(saved["us"].numpy(), unit="us", utc=True)
    candles = pd.DataFrame({name: x.numpy() for name, x in saved["columns"].items()}, times)
    market = script.Market(candles, "", args.fee, args.slippage, args.short, args.borrow_rate)
    edges = np.linspace(len(candles) // 2, len(candles), args.folds + 1).astype(int)
    rows = torch.tensor(np.c_[saved["us"], candles])
    stored = {"source": saved["source"], "names": ["time", *candles], "rows": rows}
    parts: dict[str, Any] = {"candles": Namespace(state_dict=stored.copy)}
    for fold, edge in enumerate(edges):
        was, agent = old["parts"][f"agent{fold}"], script.Agent(args, market, int(0.8 * edge))
        agent.epoch, agent.epsilon, score = was["progress"]
        agent.best_score = -math.inf if score is None else score
        agent.online.load_state_dict(renamed(was["online"]))
        agent.target.load_state_dict(renamed(was["target"]))
        agent.best.load_state_dict(renamed(was["online" if score is None else "best"]))
        agent.optimizer.load_state_dict(was["optimizer"])
        # In release 9530d0b, the last agent trained on every bar.
        share = old["settings"].get("last_train_share", 1) if fold == args.folds else 0.8
        agent.replay = with_rewards(was["replay"], market, int(share * edge), script)
        parts |= {f"agent{fold}": agent, f"AdamW{fold}": agent.optimizer, "policy": agent.best}
    state = {key: old["state"][key] for key in ("steps", "updates")}
    new = {"settings": settings_of(old), "state": state, **script.snapshot(parts)}
    return new, market.suspects


def upgrade(old: dict, script: Any, folder: Path, allowed: bool) -> dict:
    new: dict[str, dict] = {}
    suspects: list[str] = []
    if "checkpoint.pt" in old:
        new["checkpoint.pt"], suspects = upgrade_checkpoint(old["checkpoint.pt"], script)
    if policy := old.get("policy.pt"):
        settings = settings_of(policy)
        model = script.Model(Namespace(**settings), pd.DataFrame(0, [0], policy["features"]))
        model.load_state_dict(renamed(policy["q"]))
        new["policy.pt"] = {
            "settings": settings,
            "features": policy["features"],
            "suspects": suspects,
            "until": policy["trained_until"],
            "bar": str(pd.Timedelta(seconds=policy["bar_seconds"])),
            "simulated": policy["simulated"],
            **script.snapshot({"policy": model}),
        }
    return new
