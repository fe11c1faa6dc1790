"""The script against a real window: real capture, real key events, separate processes.

With WINDOWS_PYTHON set, as wine.sh does, the script and the window run under Wine.
"""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path

import mss
import numpy as np
import pytest
from trainers import ROOT, load, read_json

import dqn_hollow_knight as hk

WINE = os.environ.get("WINDOWS_PYTHON")
PYTHON = ["wine", WINE, "-u"] if WINE else [sys.executable, "-u"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
SCRIPT = [ROOT / "dqn_hollow_knight.py", "--masks", "2", "--keys", "jump=space"]
VIEWABLE = 2  # the state of an X11 window that can take the focus
no_xdotool = pytest.mark.skipif(not shutil.which("xdotool"), reason="xdotool is not installed")
pytestmark = [pytest.mark.long if WINE else pytest.mark.slow, no_xdotool]


def xdotool(words):
    subprocess.run(["xdotool", *words.split()], check=True, timeout=120)


def game_window(title="Hollow Knight"):
    desktop = hk.X11Desktop()
    for window in desktop.root.query_tree().children:
        with suppress(desktop.window_closed):  # a game may open and close one as it starts
            name = window.get_full_text_property(desktop.display.get_atom("_NET_WM_NAME"))
            if name == title and window.get_attributes().map_state == VIEWABLE:
                return window.id


def until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def running(*words, cwd=None):
    """A process, and the lines that it has `said` so far."""
    process = subprocess.Popen([*PYTHON, *words], cwd=cwd, errors="replace", **PIPES)
    process.said = []
    threading.Thread(target=lambda: process.said.extend(process.stdout), daemon=True).start()
    process.has_said = lambda text: sum(text in line for line in process.said)
    try:
        yield process
    finally:
        process.kill()
        print(*process.said[-20:])


@pytest.fixture
def game(xvfb, monkeypatch, tmp_path):
    """Gives the window a command, and returns its state."""
    monkeypatch.setenv("DISPLAY", xvfb)
    for name in ("WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    with running("-m", "rigs.boss_window", cwd=ROOT) as process:

        def command(word="state"):
            before = process.has_said("scene")
            print(word, file=process.stdin, flush=True)
            until(lambda: process.has_said("scene") > before)
            return json.loads(process.said[-1])

        command()
        until(game_window)
        xdotool(f"windowfocus {game_window()} mousemove 900 600")
        yield command
    if WINE:  # its server belongs to this display
        subprocess.run(["wineserver", "--kill"], check=False)


def tap(key, seconds=0.1):
    xdotool(f"keydown {key} sleep {seconds} keyup {key} sleep 0.6")


def test_a_recording_gives_back_the_keys_that_were_pressed_from_outside(game):
    with running(*SCRIPT, "--record", "mine") as script:
        until(lambda: script.has_said("starts a fight"))
        until(lambda: tap("Up") or game()["scene"] == "menu")
        time.sleep(1)
        tap("space")
        until(lambda: game()["scene"] == "fight")
        time.sleep(1)
        for key, seconds in [("Right", 0.7), ("x", 0.1), ("q", 0.3), ("space", 0.7), ("c", 0.1)]:
            tap(key, seconds)
        tap("Left", 0.7)
        for _ in range(4):
            game("hit")
            time.sleep(0.7)
        until(lambda: script.has_said("Stored a win"))
        assert game()["seen"] == ["attack", "dash", "jump", "left", "right", "up"]
    (path,) = Path("mine").iterdir()
    fight = hk.load_fight(path, hk.parse_args([]))
    pressed = [buttons for buttons, _ in groupby(fight.buttons) if buttons]
    assert pressed == ["right", "attack", "long-jump", "dash", "left"]
    assert (fight.recorded, fight.won, fight.rewards.sum()) == (True, True, pytest.approx(26))


def test_training_outlasts_a_lost_picture_and_a_stop_leaves_no_key_down(game):
    def fighting():
        return (state := game())["scene"] == "fight" and "attack" in state["held"]

    flags = ["--channels", "2", "--batch-size", "4", "--learning-starts", "0"]
    with running(*SCRIPT, *flags, "--run-dir", "run") as script:
        until(fighting)
        time.sleep(0.7)  # for the referee to count the masks
        game("wound"), time.sleep(0.7), game("wound")
        until(lambda: game()["scene"] != "fight")
        until(fighting)
        if not WINE:  # which captures beyond the screen's edge
            xdotool(f"windowmove {game_window()} 1500 900")
            until(lambda: script.has_said("the capture failed") and not game()["held"])
            xdotool(f"windowmove {game_window()} 100 100")
            game("wound"), game("wound")
            until(lambda: game()["scene"] != "fight")
            until(fighting)
        xdotool("mousemove 0 0") if WINE else script.send_signal(signal.SIGTERM)
        assert script.wait(120) == (130 if WINE else 143)
    until(lambda: not game()["held"])
    assert set(game()["seen"]) <= {"attack", "jump", "left", "right", "up"}
    (row,) = csv.DictReader(Path("run/metrics.csv").read_text().splitlines())
    assert (float(row["won"]), float(row["episodic_return"])) == (0, -2 * 2 - 1)


@pytest.mark.skipif(bool(WINE), reason="concerns X11")
def test_keys_go_only_to_the_game_and_a_dead_capture_is_reopened(xvfb, monkeypatch):
    monkeypatch.setenv("DISPLAY", xvfb)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    window = hk.Window("Game", hk.KEYS)
    display = window.desktop.display

    def focus_on(name, *size):
        other = window.desktop.root.create_window(10, 10, *size, 0, 0, background_pixel=0xFF8000)
        other.change_property(*map(display.get_atom, ["_NET_WM_NAME", "UTF8_STRING"]), 8, name)
        other.map()
        other.set_input_focus(2, 0)

    def fail(area):
        raise mss.ScreenShotError("for good")

    for name, *size in [(b"caf\xe9", 640, 360), (b"Game", 500, 400)]:  # such as its folder
        focus_on(name, *size)
        for use in (window.grab, window.pressed, lambda: window.hold({"attack"})):
            with pytest.raises(hk.Paused):
                use()
    assert not any(display.query_keymap())
    focus_on(b"Game", 640, 360)
    window.hold({"attack", "left"})
    assert window.pressed() == {"attack", "left"}
    window.desktop.press("a", down=True)
    assert window.pressed() == {"attack", "left", hk.UNBOUND}
    window.desktop.press("a", down=False)
    window.screen.grab = fail
    with pytest.raises(hk.Paused, match="capture"):
        window.grab()
    assert np.array_equal(window.grab(), np.broadcast_to((255, 128, 0), (360, 640, 3)))
    xdotool("mousemove 0 0")
    with pytest.raises(SystemExit, match="130"):
        hk.play(hk.BossFight(window, hk.parse_args([])), None)
    assert not any(display.query_keymap())


@pytest.mark.skipif(bool(WINE), reason="concerns X11")
def test_the_manuals_other_game_trains_in_a_real_window(xvfb, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("DISPLAY", xvfb)
    for name in ("WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    page = (ROOT / "docs/dqn_hollow_knight.md").read_text("utf-8")
    example = re.search(r"```python\n(class Catch.*?)```", page, re.S)[1]
    source = (ROOT / "dqn_hollow_knight.py").read_text("utf-8")
    mine = load(re.sub(r"(?s)def make_env.*?(?=# ---- )", lambda _: example, source), tmp_path)
    mine.Run.draw_curves = lambda *_: None

    def click_when_asked(text):  # so the run begins with a pause
        print(text)
        xdotool(f"windowfocus {game_window('Catch')} mousemove 900 600")

    click_when_asked.cache_clear = lambda: None
    mine.say_once = click_when_asked
    flags = "--channels 2 --batch-size 4 --learning-starts 4 --total-timesteps 20 --eval-episodes 1"
    with running("-m", "rigs.boss_catch", cwd=ROOT):
        until(lambda: game_window("Catch"))
        root = hk.X11Desktop().root
        root.set_input_focus(0, 0), root.query_pointer()
        mine.main([*flags.split(), "--run-dir", str(run := tmp_path / "run")])
    assert "click on a 16:9 window called Catch" in capsys.readouterr().out
    results, fight = read_json(run / "results.json"), np.load(min(run.glob("fights/*")))
    assert (results["steps"], results["updates"], abs(results["eval_return"])) == (20, 16, 1)
    assert fight["terminated"] and fight["rewards"].sum() == (1 if fight["won"] else -1)
    red, green, blue = fight["frames"][[0, -1]].swapaxes(0, 1).astype(int)
    heights = [rows.argmax() for rows in (np.minimum(red, green) - blue).sum(axis=2)]
    assert heights[0] < 15 < heights[1]  # it saw the yellow ball fall
