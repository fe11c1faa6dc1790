"""A few steps of each script, offline and with no display.

pytest tests/test_smoke.py                     # the five scripts
pytest tests/test_smoke.py --copy my_copy.py   # your own copy of any of them
"""

import csv
import importlib.util
import io
import json
import re
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from trainers import ROOT, SCRIPTS, weights


def pytest_generate_tests(metafunc):
    copies = [path.resolve() for path in metafunc.config.getoption("copy")]
    paths = copies or [ROOT / f"{script}.py" for script in SCRIPTS]
    metafunc.parametrize("path", paths, ids=lambda path: path.name)


def test_smoke(path, tmp_path, monkeypatch):
    """Each script runs as a lone copy, in an empty folder."""
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # for the workers that draw spectra
    spec = importlib.util.spec_from_file_location("lone_copy", shutil.copy(path, "lone_copy.py"))
    script = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, script)
    spec.loader.exec_module(script)
    (check_trainer if hasattr(script, "load_policy") else check_spectra)(script)


def check_trainer(script):
    script.main(["--smoke", "--seed", "3"])
    (folder,) = Path("runs").iterdir()
    results = json.loads((folder / "results.json").read_bytes())

    # Its updates count: the same run with next to no learning rate ends with other weights.
    with mock.patch("matplotlib.figure.Figure.savefig"):  # only its weights are looked at
        script.main(["--smoke", "--seed", "3", "--learning-rate", "1e-12", "--run-dir", "still"])
    trained = weights(folder / "policy.pt")
    assert trained.isfinite().all()
    assert (trained - weights("still/policy.pt")).abs().max() > 1e-5, "the weights did not change"

    # The log covers the run, and the pictures show it.
    last = table(folder / "metrics.csv")[-1]
    assert int(last["step"]) == results["steps"] and results["updates"] > 0
    assert np.isfinite([float(last["td_loss"]), float(last["q_values"])]).all()
    for picture in {folder / "curves.png", *folder.glob("*.png")}:
        assert (np.ptp(pixels(picture), axis=2) > 50).sum() > 100, f"{picture.name} has no line"

    # The score belongs to what was saved.
    assert callable(script.load_policy(folder))
    if "strategies" in results:  # a backtest
        bars, scores = table(folder / "backtest.csv"), results["strategies"]
        gain = float(bars[-1]["equity"]) / script.CASH - 1
        assert len(bars) == results["test_bars"]
        assert scores["dqn"]["total_return"] == pytest.approx(gain)
        rise = float(bars[-1]["close"]) / float(bars[0]["open"])
        assert 1 + scores["buy_and_hold"]["total_return"] == pytest.approx(rise, rel=0.02)  # costs
    else:
        assert evaluated(script, folder) == pytest.approx(results["eval_return"], abs=0.006)


def check_spectra(script):
    script.main(["--smoke"])
    rows = {row["ID"]: row for row in table("sheets/summary.csv")}
    assert float(rows["synthetic-cluster"]["VREL"]) == pytest.approx(1425, abs=30)  # as planted
    assert float(rows["synthetic-galaxy"]["VREL"]) == pytest.approx(24000, abs=40)
    assert [name for name in rows if rows[name]["RELIABLE"] != "True"] == ["synthetic-faint"]
    assert all(pixels(f"sheets/{name}_1.png").std() > 20 for name in rows)
    assert b"/Count 4" in Path("sheets/pdf/smoke.pdf").read_bytes()  # pages


def evaluated(script, folder):
    """The eval_return that --evaluate prints."""
    with redirect_stdout(io.StringIO()) as printed:
        script.main(["--evaluate", str(folder)])
    return float(re.search(r"eval_return +(\S+)", printed.getvalue())[1].replace(",", ""))


def table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB"), int)
