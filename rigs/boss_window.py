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

OUT_OF_REACH = 380  # the height at which the boss is held
HIT_DAMAGE = 12  # what the command "hit" takes from the boss's health


def listen(commands: queue.Queue[str]) -> None:
    """Queue each line of standard input, and "close" when it ends."""
    for line in sys.stdin:
        commands.put(line.strip())
    commands.put("close")


def main() -> None:
    """Run the arena, and obey "hit", "wound" and "close". Any other command only gets the state."""
    commands: queue.Queue[str] = queue.Queue()
    viewer = hk.open_viewer(hk.parse_args(["--record", ".", "--keys", "jump=space"]))
    arena = hk.Arena(seed=[0], masks=2, spectator=viewer)
    seen: set[str] = set()  # every button that has been down
    pygame.display.set_caption("Hollow Knight")
    # This comes last, since on Windows it blocks imports.
    threading.Thread(target=listen, args=[commands], daemon=True).start()
    while True:
        duel = arena.duel
        duel.script = itertools.repeat(None)  # so the boss never attacks
        duel.boss.y = OUT_OF_REACH
        duel.boss.vy = 0
        arena.wait(2 * hk.TICK)
        seen |= arena.held
        if not commands.empty():
            command = commands.get()
            if command == "close":
                return
            if command == "hit":
                duel.health = max(duel.health - HIT_DAMAGE, 0)
            if command == "wound":
                duel.masks -= 1
            state = {"scene": arena.scene, "held": sorted(arena.held), "seen": sorted(seen)}
            print(json.dumps(state), flush=True)


if __name__ == "__main__":
    main()
