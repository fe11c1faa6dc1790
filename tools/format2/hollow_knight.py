"""Format 2 of dqn_hollow_knight.py. Its files stay as they are, and its network is a recipe."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

# How the SHA-256 starts of each script that wrote this format, as it came and with row_network.
RELEASED = ["71e3e8c452c921da", "5dc3b6b18788b13f", "76b6d46990a511f8"]
RELEASED += ["752136645c97f1c4", "fde8bff91063dbff", "f7a25b75be0f5ca8"]
EDITED = "it is a run of an edited copy, and opens with that copy, which is its script.py"


def recipes(saved: dict) -> list[str]:
    """The one that has this file's network. Only the one-row network lacks `features`."""
    is_stacked = "network.features.1.weight" in saved["parts"]["policy"]
    return ["stacked_network" if is_stacked else "row_network"]


def refuse_edited(saved: dict, script: Any, folder: Path) -> None:
    """By the text of its script.py, or for a policy that was shared alone, by its outputs."""
    if (folder / "script.py").exists():
        text = (folder / "script.py").read_text("utf-8").encode()
        if hashlib.sha256(text).hexdigest()[:16] not in RELEASED and text != script.SOURCE:
            raise ValueError(EDITED)
    elif "shape" in saved:
        agent = script.Agent(*saved["shape"])
        agent.load_state_dict(saved["parts"]["policy"])
        if not np.allclose(agent.probe(), saved["probes"]["policy"], rtol=1e-3, atol=1e-3):
            raise ValueError(EDITED)


def upgrade(old: dict, script: Any, folder: Path, allowed: bool) -> dict:
    """The same content, less the old format's number."""
    refuse_edited(next(iter(old.values())), script, folder)
    return {
        name: {key: value for key, value in saved.items() if key != "format_version"}
        for name, saved in old.items()
    }
