"""The practice arena in a real window, standing in for the game on X11 or Windows.

Each line on standard input is a command, and is answered with a line of JSON. The boss keeps
out of reach, so that only commands change anybody's health.
"""

import itertools
import json
import queue
import sys
import threading

import pygame

import dqn_hollow_knight as hk


def main() -> None:
    commands: queue.Queue[str] = queue.Queue()

    def listen() -> None:
        for line in itertools.chain(sys.stdin, ["close"]):
            commands.put(line.strip())

    viewer = hk.open_viewer(hk.parse_args(["--record", ".", "--keys", "jump=space"]))
    arena, seen = hk.Arena([0], 2, viewer), set()
    pygame.display.set_caption("Hollow Knight")
    threading.Thread(target=listen, daemon=True).start()  # last: on Windows it blocks imports
    while True:
        duel = arena.duel
        duel.script, duel.boss.y, duel.boss.vy = itertools.repeat(None), 380, 0
        arena.wait(2 * hk.TICK)
        seen |= arena.held
        if not commands.empty():
            command = commands.get()
            if command == "close":
                return
            duel.health = max(duel.health - 12 * (command == "hit"), 0)
            duel.masks -= command == "wound"
            state = {"scene": arena.scene, "held": sorted(arena.held), "seen": sorted(seen)}
            print(json.dumps(state), flush=True)


if __name__ == "__main__":
    main()
