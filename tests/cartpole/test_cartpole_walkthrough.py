"""The edits in docs/walkthrough.md and the ablations that it quotes fit the script, and work."""

import re

import pandas as pd
import pytest
from cartpole_toys import replay, results
from PIL import Image
from trainers import ROOT, load

from benchmarks.cartpole import ablations
from tools.apply_recipe import patched

SOURCE = (ROOT / "dqn_cartpole.py").read_text("utf-8")


def test_the_three_edits_do_what_the_page_says(train, tmp_path):
    page = (ROOT / "docs/walkthrough.md").read_text("utf-8")
    hunks = re.findall(r"```diff\n(.*?)```", page, re.S)
    mine = load(patched(SOURCE, "".join(f"@@\n{hunk}" for hunk in hunks)), tmp_path)
    folder = train("--env-id MountainCar-v0 --n-step 1", script=mine)
    assert len(mine.load_agent(folder)[0].network.body) == 9
    assert (replay(folder)["reward"] > -1).all() and results(folder)["eval_return"] == -200
    assert (pd.read_csv(folder / "metrics.csv").gap >= 0).all()
    with Image.open(folder / "curves.png") as curves:
        assert curves.width == 4 * 400


@pytest.mark.parametrize("change", ablations.EDITS)
def test_an_ablation_still_fits(change, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert ablations.changed_source(change) != SOURCE
