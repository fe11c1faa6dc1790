"""The practice arena in a real window, standing in for the game on X11 or Windows.

    python tests/hollow_knight/arena_window.py [WIDTH HEIGHT MASKS]

Like the game, it runs in real time and polls the keyboard once a frame. A second window plays
the part of the user's other programs. Each line on standard input names a method of `Rig`, and is
answered with one line of JSON.
"""

import contextlib
import ctypes
import itertools
import json
import os
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))
os.environ["PYGAME_HIDE_SUPPORT_PROMPT"] = "1"

import pygame  # noqa: E402

import dqn_hollow_knight as hk  # noqa: E402

GAME, OTHER = "Hollow Knight", "Hollow Knight - a page in the browser"
# Python under Wine cannot start with a plain file for one of its streams.
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
PIPES |= {"text": True, "errors": "replace"}


class X11:
    def __init__(self):
        self.desktop = hk.X11Desktop()

    def focus(self, title):
        next(self.desktop.find(title)).set_input_focus(2, 0)
        self.desktop.display.sync()

    def point_at(self, x, y):
        self.desktop.root.warp_pointer(x, y)
        self.desktop.display.sync()

    def keys_down(self):
        return sum(byte.bit_count() for byte in self.desktop.display.query_keymap())


class Windows:
    def __init__(self):
        self.down = set()
        threading.Thread(target=self.watch_keyboard, daemon=True).start()

    def watch_keyboard(self):
        """Wine's GetAsyncKeyState misses keys sent as scan codes, but a low-level hook does not."""
        user32 = ctypes.windll.user32

        @ctypes.WINFUNCTYPE(ctypes.c_long, ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p)
        def hook(code, message, event):
            _, scan_code, flags = (ctypes.c_uint32 * 3).from_address(event)
            (self.down.discard if flags & 0x80 else self.down.add)(scan_code)
            return 0

        assert user32.SetWindowsHookExW(13, hook, None, 0)  # WH_KEYBOARD_LL
        while user32.GetMessageW(ctypes.create_string_buffer(64), None, 0, 0):
            pass

    def focus(self, title):
        ctypes.windll.user32.SetForegroundWindow(ctypes.windll.user32.FindWindowW(None, title))

    def point_at(self, x, y):
        ctypes.windll.user32.SetCursorPos(x, y)

    def keys_down(self):
        return len(self.down)


class Rig:
    def __init__(self, width=1280, height=720, masks=9):
        pygame.display.init()
        self.other = pygame.Window(OTHER, (160, 90), position=(1700, 60))
        self.window = pygame.Window(GAME, (width, height), position=(137, 211))
        self.system = Windows() if sys.platform == "win32" else X11()
        self.system.point_at(1750, 400)
        self.arena, self.duels = hk.Arena(0, masks), []
        self.buttons = {key: button for button, key in hk.bind_keys(["jump=space"]).items()}
        self.held, self.seen, self.slashes, self.stray = set(), set(), 0, 0

    def poll(self):
        for event in pygame.event.get((pygame.KEYDOWN, pygame.KEYUP)):
            button = self.buttons.get(pygame.key.name(event.key), "unbound")
            if event.type == pygame.KEYUP:
                self.held.discard(button)
            elif event.window == self.window:
                self.held.add(button)
            else:
                self.stray += 1
        pygame.event.clear(pump=False)
        self.arena.hold(self.held)
        self.seen |= self.held
        if self.arena.scene == "fight":
            if self.arena.duel not in self.duels:
                self.duels.append(self.arena.duel)
                self.slashes = 0
            self.slashes += "attack" in self.held - self.arena.polled

    def run(self, commands):
        clock, began = pygame.time.Clock(), time.perf_counter()
        while True:
            self.poll()
            while self.arena.ticks * hk.TICK < time.perf_counter() - began:
                self.arena.wait(hk.TICK, lambda spare: None)
            surface = self.window.get_surface()
            picture = pygame.image.frombuffer(self.arena.grab(), (384, 216), "RGB")
            pygame.transform.scale(picture.convert(surface), surface.get_size(), surface)
            self.window.flip()
            while not commands.empty():
                getattr(self, commands.get())()
                print(json.dumps(self.state()), flush=True)
            clock.tick(30)

    def state(self):
        return {
            "scene": self.arena.scene,
            "fights": [[duel.masks, duel.health] for duel in self.duels],
            "slashes": self.slashes,
            "seen": sorted(self.seen),
            "stray": self.stray,
            "keys_down": self.system.keys_down(),
        }

    def focus(self):
        self.system.focus(GAME)

    def unfocus(self):
        self.system.focus(OTHER)

    def corner(self):
        self.system.point_at(0, 0)

    def calm(self):
        """The boss stops attacking, out of reach, so that the fight lasts."""
        self.arena.duel.boss_script = itertools.repeat(None)
        self.arena.duel.boss, self.arena.duel.ball = hk.Body(hk.WALLS[1], 0, 0, -100), None

    def wound(self):
        self.arena.duel.health = max(self.arena.duel.health - 18, 5)

    def kill(self):
        self.arena.duel.health = 0

    def leave_screen(self):
        self.window.position = (1500, 900)

    def close(self):
        sys.exit()


class Remote:
    """A rig in another process."""

    def __init__(self, process):
        self.process = process

    def __call__(self, command="state"):
        print(command, file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith("{"):
                return json.loads(line)
            print("rig:", line, end="")
        raise AssertionError("the rig has died")

    def until(self, condition, seconds=90):
        deadline = time.monotonic() + seconds
        while not condition(state := self()):
            assert time.monotonic() < deadline, f"still waiting, with {state}"
            time.sleep(0.02)
        return state


@contextlib.contextmanager
def launch(python, *settings):
    command = [*python, __file__, *map(str, settings)]
    with subprocess.Popen(command, **PIPES) as process:  # closing its input ends it
        remote = Remote(process)
        remote()
        yield remote


def main():
    commands = queue.Queue()

    def listen():
        for line in sys.stdin:
            commands.put(line.strip())
        commands.put("close")

    rig = Rig(*map(int, sys.argv[1:]))
    threading.Thread(target=listen, daemon=True).start()
    rig.run(commands)


if __name__ == "__main__":
    main()
