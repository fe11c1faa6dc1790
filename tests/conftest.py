import gc
import os
import shutil
import subprocess
from pathlib import Path

import matplotlib
import pytest


def pytest_configure():
    gc.set_threshold(100_000)  # as each main does: searching torch's many objects costs seconds


def pytest_sessionfinish():
    gc.freeze()  # and so does the search at exit


def pytest_addoption(parser):
    purpose = "tests/test_smoke.py checks this copy of a script, in place of the five"
    parser.addoption("--copy", type=Path, action="append", default=[], help=purpose)


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """No test reaches Binance or the user's own cache, whatever it runs."""
    monkeypatch.setenv("BINANCE_API_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("MPLCONFIGDIR", matplotlib.get_cachedir())  # keep the font list


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("REAL_DATA"):
        pytest.skip("REAL_DATA does not name a folder of real files")
    return Path(os.environ["REAL_DATA"]).resolve()


@pytest.fixture
def xvfb():
    """The DISPLAY of a private 1920x1200 X server."""
    if not shutil.which("Xvfb"):
        pytest.skip("Xvfb is not installed")
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "1920x1200x24", "-nolisten", "tcp"]
    with subprocess.Popen(
        [*command, "-noreset"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        try:
            yield ":" + server.stdout.readline().strip()
        finally:
            server.terminate()
