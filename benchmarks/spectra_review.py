"""How long the review window takes to answer a key, with few objects graded and with many.

    python benchmarks/spectra_review.py [--graded 10 10000]   # needs a display

Each figure is from the key to the painted window, in CPU seconds: the median of 11, and the most.
The windows are open together and take turns, so that a busy machine slows them alike.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from matplotlib import pyplot

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from spectra_plot import COLUMNS, Options, Review, tidy_row, write_synthetic, write_table

# The keys that lead up to the one that is timed, and that key.
ACTIONS = {
    "next peak": ("", "p"),
    "a typed z": ("z0.1", "enter"),
    "original": ("p", "o"),
    "grade, save and next": ("", "3"),
}
REPEATS = 11


def open_review(folder: Path, graded: int) -> Review:
    folder.mkdir()
    write_synthetic(folder / "a.fits", "cool", 1400, 20, seed=1)
    rows = []
    for i in range(graded + REPEATS + 1):
        os.link(folder / "a.fits", path := folder / f"{i:07}.fits")
        rows.append(tidy_row({"ORIGINALFILE": path, "VREL": 1400, "VERR": 9.5, "TDR": 12.5}))
    grades = [row | {"GRADE": "4"} for row in rows[:graded]]
    write_table(folder / "grades.csv", grades, [*COLUMNS, "GRADE"])
    review = Review(rows, Options(), folder / "grades.csv")
    with mock.patch.object(pyplot, "show"):  # which would wait for the window to close
        review.run()
    pyplot.show(block=False)
    return review


def seconds(review: Review, before: str, key: str) -> float:
    canvas: Any = review.sheet.figure.canvas
    for each in before:
        review.press(each)
    canvas.flush_events()
    start = time.process_time()
    review.press(key)
    canvas.flush_events()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graded", type=int, nargs="+", default=[10, 10_000])
    counts = parser.parse_args().graded
    print(f"| Key | {' | '.join(f'{n:,} graded' for n in counts)} |\n|---{'|---' * len(counts)}|")
    with tempfile.TemporaryDirectory() as folder:
        reviews = [open_review(Path(folder, str(count)), count) for count in counts]
        for name, keys in ACTIONS.items():
            turns = [[seconds(review, *keys) for review in reviews] for _ in range(REPEATS)]
            times = zip(*turns, strict=True)
            cells = (f"{statistics.median(each):.2f} ({max(each):.2f})" for each in times)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
