"""Fail when the section that the trainers repeat differs between them.

python .ci/check_copies.py                     # show the differences
python .ci/check_copies.py --write [FILE...]   # copy dqn_cartpole.py's text into the others
"""

import difflib
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODEL = "dqn_cartpole.py"
COPIES = ["dqn_btc.py", "maddpg_mpe.py", "dqn_hollow_knight.py"]
SECTION = re.compile(r"^# ---- The run folder: the same text.*?(?=^@plain_exits)", re.M | re.S)


def main() -> int:
    (original,), status = SECTION.findall((ROOT / MODEL).read_text("utf-8")), 0
    for name in [word for word in sys.argv[1:] if word != "--write"] or COPIES:
        text = (ROOT / name).read_text("utf-8")
        (copy,) = SECTION.findall(text)
        if copy != original and "--write" in sys.argv:
            (ROOT / name).write_text(text.replace(copy, original), "utf-8")
        elif copy != original:
            lines = copy.splitlines(keepends=True), original.splitlines(keepends=True)
            sys.stdout.writelines(difflib.unified_diff(*lines, name, MODEL))
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
