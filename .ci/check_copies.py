"""Fail when the text that the scripts repeat differs between them.

python .ci/check_copies.py                     # show the differences
python .ci/check_copies.py --write [FILE...]   # copy dqn_cartpole.py's text into the others
"""

import difflib
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODEL = "dqn_cartpole.py"
RUN_FOLDER = r"^# ---- Flags and the run folder.*?(?=^def main\()"
SAVE_GIF = r"^def save_gif\(.*?\n\n\n"
FLAGS = r"^class UsageError.*?raise UsageError\(message\)\n"
COPIES = {
    "dqn_btc.py": [RUN_FOLDER],
    "maddpg_mpe.py": [RUN_FOLDER, SAVE_GIF],
    "dqn_hollow_knight.py": [RUN_FOLDER, SAVE_GIF],
    "spectra_plot.py": [FLAGS],
}


def main() -> int:
    model, status = (ROOT / MODEL).read_text(encoding="utf-8"), 0
    for name in [word for word in sys.argv[1:] if word != "--write"] or COPIES:
        text = fixed = (ROOT / name).read_text(encoding="utf-8")
        for block in COPIES[name]:
            original, copies = (re.findall(block, each, re.M | re.S) for each in (model, text))
            if not copies:
                sys.exit(f"{name} has nothing that matches {block}")
            fixed = fixed.replace(copies[0], original[0])
        if fixed != text and "--write" in sys.argv:
            (ROOT / name).write_text(fixed, encoding="utf-8")
        elif fixed != text:
            lines = text.splitlines(keepends=True), fixed.splitlines(keepends=True)
            sys.stdout.writelines(difflib.unified_diff(*lines, name, f"as in {MODEL}"))
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
