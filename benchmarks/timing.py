"""The CPU time of a whole Python process. Linux and macOS only."""

import os
import subprocess
import sys
from typing import NamedTuple

QUIET_AND_ONE_THREAD = {"TQDM_DISABLE": "1", "OMP_NUM_THREADS": "1"}


class Timed(NamedTuple):
    """A process that has ended."""

    seconds: float  # of CPU, with those of the processes that it waited for
    output: str


def children_seconds() -> float:
    """The CPU time of every process that this one has waited for so far."""
    times = os.times()
    return times.children_user + times.children_system


def timed(*words: object) -> Timed:
    """Run Python with these words as its arguments."""
    before = children_seconds()
    command = [sys.executable, *map(str, words)]
    output = subprocess.check_output(command, env=os.environ | QUIET_AND_ONE_THREAD, text=True)
    return Timed(children_seconds() - before, output.strip())
