"""Format 2 of dqn_hollow_knight.py. Its files stay as they are, and its network is a recipe."""

import hashlib
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

# How the SHA-256 starts of each script that wrote this format, as it came and with row_network.
RELEASED = ["71e3e8c452c921da", "5dc3b6b18788b13f", "76b6d46990a511f8"]
RELEASED += ["752136645c97f1c4", "fde8bff91063dbff", "f7a25b75be0f5ca8"]
DIGEST_LENGTH = 16  # the hex digits in each of those
EDITED = "it is a run of an edited copy, and opens with that copy, which is its script.py"

Saved = dict[str, Any]  # what a torch file holds, or a part of that


def recipes(saved: Saved) -> list[str]:
    """The recipe that has this file's network. Only the one-row network lacks `features`."""
    is_stacked = "network.features.1.weight" in saved["parts"]["policy"]
    return ["stacked_network" if is_stacked else "row_network"]


def refuse_edited(saved: Saved, script: ModuleType, folder: Path) -> None:
    """Raise for an edited copy's run, known by its script.py or, failing that, its outputs."""
    if (folder / "script.py").exists():
        text = (folder / "script.py").read_text("utf-8").encode()
        digest = hashlib.sha256(text).hexdigest()
        if digest[:DIGEST_LENGTH] not in RELEASED and text != script.SOURCE:
            raise ValueError(EDITED)
    elif "shape" in saved:
        agent = script.Agent(*saved["shape"])
        agent.load_state_dict(saved["parts"]["policy"])
        if not np.allclose(agent.probe(), saved["probes"]["policy"], rtol=1e-3, atol=1e-3):
            raise ValueError(EDITED)


def upgrade(old: Saved, script: ModuleType, folder: Path, allowed: bool) -> Saved:
    """The same content, less the old format's number."""
    refuse_edited(next(iter(old.values())), script, folder)
    new = {}
    for name, saved in old.items():
        new[name] = {key: value for key, value in saved.items() if key != "format_version"}
    return new
