"""Apply a recipe to your copy of a script, as `patch` would, on any system.

python tools/apply_recipe.py my_copy.py docs/changes/dueling_head.diff
"""

import argparse
import re
from pathlib import Path


def patched(source: str, diff: str) -> str:
    """Each hunk goes where its old lines are found, whatever their line numbers."""
    hunks = re.split(r"(?m)^@@.*\n", diff)[1:]
    if not hunks:
        raise ValueError("it is not a diff")
    for hunk in hunks:
        lines = [line or " " for line in hunk.splitlines()]
        old, new = ("".join(f"{x[1:]}\n" for x in lines if x[0] in kept) for kept in (" -", " +"))
        if source.count(old) != 1:
            raise ValueError(f"the script has changed near {old.strip().splitlines()[0]!r}")
        source = source.replace(old, new)
    return source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, usage=argparse.SUPPRESS)
    parser.add_argument("script", type=Path, help="your copy, which is changed in place")
    parser.add_argument("recipe", type=Path, help="a .diff file")
    args = parser.parse_args()
    try:
        text = patched(args.script.read_text("utf-8"), args.recipe.read_text("utf-8"))
    except (OSError, ValueError) as error:
        parser.error(f"cannot apply {args.recipe}: {error}")
    args.script.write_text(text, "utf-8", newline="\n")


if __name__ == "__main__":
    main()
