"""Fail when the text that the trainers repeat differs between them.

python .ci/check_copies.py           # show the differences
python .ci/check_copies.py --write   # copy dqn_cartpole.py's text into the others
"""

import difflib
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODEL = "dqn_cartpole.py"
OTHERS = ["dqn_btc.py", "maddpg_mpe.py", "dqn_hollow_knight.py"]
RUN_FOLDER = re.compile(r"^# ---- Flags and the run folder.*?(?=^def main\()", re.M | re.S)
SAVE_GIF = re.compile(r"^def save_gif\(.*?\n\n\n", re.M | re.S)  # only where there is a GIF


def main() -> int:
    model, status = (ROOT / MODEL).read_text(encoding="utf-8"), 0
    for name in OTHERS:
        text = fixed = (ROOT / name).read_text(encoding="utf-8")
        if not RUN_FOLDER.search(text):
            sys.exit(f"{name} has no section 'Flags and the run folder'")
        for block in (RUN_FOLDER, SAVE_GIF):
            for copy in block.findall(text):
                fixed = fixed.replace(copy, block.findall(model)[0])
        if fixed != text and "--write" in sys.argv:
            (ROOT / name).write_text(fixed, encoding="utf-8")
        elif fixed != text:
            lines = text.splitlines(keepends=True), fixed.splitlines(keepends=True)
            sys.stdout.writelines(difflib.unified_diff(*lines, name, f"as in {MODEL}"))
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
