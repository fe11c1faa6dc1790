"""Apply a recipe to your copy of a script, as `patch` would, on any system.

python tools/apply_recipe.py my_copy.py docs/changes/dueling_head.diff
"""

import argparse
import re
from pathlib import Path


def side_of(hunk: str, sign: str) -> str:
    """A hunk's text before the change, for the sign "-", or after it, for "+"."""
    text = ""
    for line in hunk.splitlines():
        if not line or line[0] in (" ", sign):  # an editor may strip a blank line's space
            text += line[1:] + "\n"
    return text


def patched(source: str, diff: str) -> str:
    """The changed source. Each hunk goes where its old lines are, whatever their numbers."""
    hunks = re.split(r"(?m)^@@.*\n", diff)[1:]
    if not hunks:
        raise ValueError("it is not a diff")
    for hunk in hunks:
        old = side_of(hunk, "-")
        new = side_of(hunk, "+")
        if source.count(old) != 1:
            first_line = old.strip().splitlines()[0]
            raise ValueError(f"the script has changed near {first_line!r}")
        source = source.replace(old, new)
    return source


def main() -> None:
    """Change the script in place, or leave it whole if any hunk does not fit."""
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
