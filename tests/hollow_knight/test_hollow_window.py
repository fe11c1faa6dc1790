"""The script against the arena in a real window: real capture, real key events, two processes.

With WINDOWS_PYTHON set, as wine.sh does, both processes run under Wine.
"""

import csv
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import arena_window
import numpy as np
import pytest
import torch
from PIL import Image

import dqn_hollow_knight as hk

WINE = os.environ.get("WINDOWS_PYTHON")
PYTHON = ["wine", WINE] if WINE else [sys.executable]
TINY = "--channels 4 --batch-size 8 --buffer-size 2000 --learning-starts 10 --keys jump=space"
x11_only = pytest.mark.skipif(bool(WINE), reason="concerns X11 or POSIX signals")
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def desktop(xvfb, monkeypatch, tmp_path):
    monkeypatch.setenv("DISPLAY", xvfb)
    for name in ("WAYLAND_DISPLAY", "XDG_SESSION_TYPE", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    shutil.copy(hk.__file__, tmp_path)
    yield
    if WINE:  # its server belongs to this display
        subprocess.run(["wineserver", "--wait"], check=True, timeout=60)


class Script(subprocess.Popen):
    """A lone copy of the script, running, and what it has `said` so far."""

    def __init__(self, flags):
        command = [*PYTHON, "dqn_hollow_knight.py", *TINY.split(), *flags.split()]
        super().__init__(command, **arena_window.PIPES)
        self.said, self.listener = "", threading.Thread(target=self.listen, daemon=True)
        self.listener.start()

    def listen(self):
        for line in self.stdout:
            self.said += line

    def __exit__(self, *error):
        self.kill()
        self.wait()
        self.listener.join(5)
        print(self.said)


def playing(fight):
    return lambda state: len(state["fights"]) == fight and state["slashes"] and state["keys_down"]


def test_whole_fights_a_lost_focus_and_the_fail_safe_corner():
    with (
        arena_window.launch(PYTHON, 1280, 720, 3) as rig,
        Script("--masks 3 --run-dir run") as process,
    ):
        rig("unfocus")
        state = rig.until(lambda state: "Paused" in process.said)
        assert (state["seen"], state["stray"]) == ([], 0)

        # The first fight is lost, as random play does.
        rig("focus")
        rig.until(lambda state: state["fights"] and state["fights"][0][0] == 0)

        # The second is interrupted, with keys down.
        rig.until(lambda state: len(state["fights"]) == 2)
        rig("calm")
        rig.until(playing(2))
        rig("unfocus")
        stray = rig.until(lambda state: process.said.count("Paused") == 2)["stray"]
        assert stray <= 3  # only what was down or on its way at that moment
        for _ in range(20):
            time.sleep(0.05)
            assert (rig()["keys_down"], rig()["stray"]) == (0, stray)
        rig("focus")
        rig("kill")

        # The third is won.
        rig.until(lambda state: len(state["fights"]) == 3)
        rig("calm")
        rig.until(playing(3))
        for _ in range(2):  # each wound stays on show for a few steps
            slashes = rig("wound")["slashes"]
            rig.until(lambda state, before=slashes: state["slashes"] > before + 3)
        rig("kill")

        rig.until(lambda state: len(state["fights"]) == 4)
        rig("calm")
        rig.until(playing(4))
        rig("corner")
        assert process.wait(60) == 130
        state = rig()

    assert state["keys_down"] == 0
    assert state["seen"] == ["attack", "jump", "left", "right", "up"]
    assert "--resume" in process.said
    with open("run/metrics.csv") as file:
        lost, won = csv.DictReader(file)
    dealt = 1 - state["fights"][0][1] / hk.Duel.BOSS_HEALTH
    assert (float(lost["won"]), float(won["won"])) == (0, 1)
    assert float(lost["episodic_return"]) == pytest.approx(25 * dealt - 2 * 3 - 1, abs=0.15)
    assert float(won["episodic_return"]) == pytest.approx(25 + 1)
    saved = torch.load("run/checkpoint.pt", weights_only=True)
    steps = sum(float(row["episodic_length"]) for row in (lost, won))
    assert saved["parts"]["replay"]["added"] == steps + 2  # nothing of the other two fights
    assert saved["state"]["updates"] > 0


@pytest.mark.parametrize(
    ("stop", "evaluating", "status"),
    [
        ("SIGINT", False, 130),
        pytest.param("SIGHUP", True, 143, marks=x11_only),  # which goes through SIGTERM
    ],
)
def test_a_signal_leaves_no_key_down(stop, evaluating, status, request):
    stop = signal.Signals[stop]
    before = signal.signal(stop, signal.SIG_DFL)  # the script would inherit nohup's deafness
    request.addfinalizer(lambda: signal.signal(stop, before))
    if evaluating:
        hk.main(["--smoke", "--run-dir", "run"])
        policy = torch.load("run/policy.pt", weights_only=True)
        policy["settings"]["practice"] = False
        for head in ("advantages.0.bias", "advantages.1.bias"):
            policy["q"][head][1] = 1000  # always left and attack
        torch.save(policy, "run/policy.pt")
    with (
        arena_window.launch(PYTHON, 640, 360) as rig,
        Script("--evaluate run" if evaluating else "--run-dir run") as process,
    ):
        rig("focus")
        rig.until(playing(1))
        process.send_signal(stop)
        assert process.wait(60) == status
        assert rig()["keys_down"] == 0
    assert "Traceback" not in process.said


def test_calibration_looks_at_the_window_and_presses_nothing():
    with (
        arena_window.launch(PYTHON, 1366, 768, 7) as rig,
        Script("--calibrate --masks 7") as process,
    ):
        rig("focus")
        assert process.wait(120) == 0
        assert rig()["seen"] == []
    assert "Masks: 7 of 7" in process.said
    statue = np.asarray(Image.open("calibration.png"))[580, 640]
    assert statue.tolist() == [70, 70, 80]  # RGB, not the capture's BGR


@x11_only
def test_each_trouble_with_the_window_has_its_message():
    with pytest.raises(hk.UsageError, match=r"no window is called .* start the game"):
        hk.Window("Hollow Knight", hk.KEYS)
    with (
        arena_window.launch(PYTHON, 800, 600) as rig,
        hk.open_window("Hollow Knight", hk.KEYS) as window,
    ):
        rig("focus")
        with pytest.raises(hk.UsageError, match="800x600: pick a 16:9"):
            window.grab()
    with arena_window.launch(PYTHON, 640, 360) as rig:
        window = hk.Window("Hollow Knight", hk.KEYS)
        rig("focus")
        assert window.grab().shape == (360, 640, 3)
        rig("leave_screen")
        with pytest.raises(hk.UsageError, match="move all of it onto the screen"):
            window.grab()
    with pytest.raises(hk.UsageError, match="has closed"):
        window.grab()


@x11_only
def test_a_folder_with_the_games_name_gets_no_keys():
    desktop = hk.X11Desktop()
    windows = []
    for name, size in [(b"caf\xe9", (9, 9)), (b"Game", (500, 400)), (b"Game", (640, 360))]:
        windows.append(desktop.root.create_window(10, 10, *size, 0, 0))
        atoms = map(desktop.display.get_atom, ["_NET_WM_NAME", "UTF8_STRING"])
        windows[-1].change_property(*atoms, 8, name)
        windows[-1].map()
    _, folder, game = windows
    game.set_input_focus(2, 0)
    desktop.display.sync()
    with hk.open_window("Game", hk.KEYS) as window:
        window.hold({"attack"})
        assert any(desktop.display.query_keymap())
        folder.set_input_focus(2, 0)
        desktop.display.sync()
        with pytest.raises(hk.BrokenFight):
            window.wait(10, lambda spare: None)
        with pytest.raises(hk.BrokenFight):
            window.hold({"attack"})
        assert not any(desktop.display.query_keymap())


STOPPED_IN_MID_REQUEST = """
import select, signal, dqn_hollow_knight as hk
with hk.open_window("Hollow Knight", hk.KEYS) as window:
    window.hold({"attack"})
    def stop(*_, real=select.select):
        select.select = real
        signal.raise_signal(signal.SIGTERM)
    select.select = stop
    window.grab()
"""


@x11_only
def test_a_signal_in_the_middle_of_an_x11_request_leaves_no_key_down():
    with arena_window.launch(PYTHON, 640, 360) as rig:
        rig("focus")
        stopped = subprocess.run([*PYTHON, "-c", STOPPED_IN_MID_REQUEST], timeout=60, check=False)
        assert (stopped.returncode, rig()["keys_down"]) == (143, 0)
