"""Bring the run folders of earlier releases up to today's format.

    python tools/upgrade_run.py runs/NAME
    python tools/upgrade_run.py runs                           # every run inside
    python tools/upgrade_run.py runs/NAME --env-id my_module:MyEnv-v0

The files that it replaces are kept in the run's `format1` or `format2` folder. It is for runs
of the scripts as they were released: a run of an edited copy belongs to that copy.
"""

import argparse
import filecmp
import importlib.util
import itertools
import json
import re
import runpy
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

HERE = Path(__file__).resolve().parent
RECIPES = HERE / "changes" if (HERE / "changes").is_dir() else HERE.parent / "docs/changes"
CONVERTERS = {
    "dqn_btc": "btc.py",
    "dqn_cartpole": "cartpole.py",
    "dqn_hollow_knight": "hollow_knight.py",
    "maddpg_mpe": "maddpg.py",
}
FORMATS = {"dqn_btc": 3, "dqn_cartpole": 2, "dqn_hollow_knight": 3, "maddpg_mpe": 2}  # today's
TORCH_FILES = ["policy.pt", "checkpoint.pt"]  # in the order that they are replaced
KEPT_FILES = [*TORCH_FILES, "config.json", "results.json", "metrics.csv", "script.py"]

Saved = dict[str, Any]  # what a torch file holds, or a part of that
# A converter's `upgrade`: (old files, today's script, run folder, may import a task) -> new files.
Converter = Callable[[Saved, ModuleType, Path, bool], Saved]


def old_files(folder: Path) -> Saved:
    """The content of each of the folder's torch files whose format is an earlier one."""
    found = {}
    for name in TORCH_FILES:
        if (folder / name).is_file():
            content = torch.load(folder / name, "cpu", weights_only=True)
            if content["format_version"] < FORMATS[content["script"]]:
                found[name] = content
    return found


def load_script(name: str, recipes: list[str]) -> ModuleType:
    """Today's script, patched with recipes that restore the features which an old run needs."""
    source = (HERE.parent / f"{name}.py").read_text("utf-8")
    patched = runpy.run_path(str(HERE / "apply_recipe.py"))["patched"]
    for recipe in recipes:
        source = patched(source, (RECIPES / f"{recipe}.diff").read_text("utf-8"))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, f"upgrading_{name}.py")
        path.write_text(source, "utf-8", newline="\n")
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec and spec.loader  # a .py file always has both
        module = importlib.util.module_from_spec(spec)
        sys.modules[path.stem] = module
        spec.loader.exec_module(module)
    return module


def place_of_originals(folder: Path, names: list[str], version: int) -> Path:
    """The backup folder: one that already has these same files, or else the first unused name."""
    for number in itertools.count(1):
        place = folder / (f"format{version}" if number == 1 else f"format{version}-{number}")
        same, _, _ = filecmp.cmpfiles(folder, place, names, shallow=False)
        if same == names or not place.exists():
            break
    return place


def keep_originals(folder: Path, place: Path) -> None:
    """Copy the run's files. The place appears only once it holds them all."""
    draft = place.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    for name in KEPT_FILES:
        if (folder / name).is_file():
            shutil.copy2(folder / name, draft)
    draft.rename(place)


def upgrade(folder: Path, env_id: str | None = None) -> str:
    """Upgrade a run, unless another process is using it. Returns what to tell the user."""
    old = old_files(folder)
    if not old:
        return "is up to date"
    first = next(iter(old.values()))
    version = first["format_version"]
    converter = runpy.run_path(str(HERE / f"format{version}" / CONVERTERS[first["script"]]))
    recipes = converter["recipes"](first) if "recipes" in converter else []
    script = load_script(first["script"], recipes)
    stored_id = first["settings"].get("env_id", "")
    may_import = ":" not in stored_id or stored_id == env_id  # importing a module runs its code
    script.refuse_links(folder)
    with script.locked(folder):
        convert(folder, script, converter["upgrade"], version, may_import)
    return f"is upgraded: open it with {folder / 'script.py'}" if recipes else "is upgraded"


def convert(
    folder: Path, script: ModuleType, converter: Converter, version: int, may_import: bool
) -> None:
    """Replace the files of earlier formats, and no others. After a stop, the same call goes on."""
    script_copy = folder / "script.py"
    was_begun = (folder / "format1").exists()
    if version == 1 and script_copy.exists() and not was_begun:  # format 1 wrote no script.py
        raise ValueError("it holds a script.py, which would be replaced: move that away")
    old = old_files(folder)
    stale = list(old)
    originals = place_of_originals(folder, stale, version)
    if "checkpoint.pt" in old:
        # An interrupted upgrade may have replaced policy.pt, so take the old one from the backup.
        old = old_files(originals) | old
    new = converter(old, script, folder, may_import)

    if not originals.exists():
        keep_originals(folder, originals)
    if "checkpoint.pt" in stale or not script_copy.exists():
        with script.replacing(script_copy) as file:
            file.write(script.SOURCE)
    if "policy.pt" in stale:
        policy = new["policy.pt"]
        policy["settings"] = script.without_folders(policy["settings"])
        script.save_file(folder / "policy.pt", policy)
    if "checkpoint.pt" in stale:
        checkpoint = new["checkpoint.pt"]
        write_config(checkpoint["settings"], script, folder, originals)
        rows = checkpoint.get("rows", old["checkpoint.pt"]["rows"])
        checkpoint["rows"] = [without_blanks(row) for row in rows]
        checkpoint.setdefault("clock", old["checkpoint.pt"]["clock"])
        script.save_file(folder / "checkpoint.pt", checkpoint)


def write_config(settings: Saved, script: ModuleType, folder: Path, originals: Path) -> None:
    """Write today's config.json, which keeps the library versions that made the run."""
    old_config = originals / "config.json"
    versions = {}
    if old_config.exists():
        versions = json.loads(old_config.read_bytes())["versions"]
    script.save_file(folder / "config.json", {"settings": settings, "versions": versions})


def without_blanks(row: Saved) -> Saved:
    """A row of metrics with only the values that were measured."""
    return {key: value for key, value in row.items() if value is not None}


def find_runs(folders: list[Path]) -> list[Path]:
    """Every run in or below these folders, but for the originals that an upgrade has kept."""
    runs = set()
    for folder in folders:
        for name in TORCH_FILES:
            for path in folder.rglob(name):
                if not re.match(r"format\d", path.parent.name):
                    runs.add(path.parent)
    return sorted(runs)


def main(argv: list[str] | None = None) -> None:
    """Upgrade each run that it finds, and exit with status 2 if any of them failed."""
    parser = argparse.ArgumentParser(
        usage=argparse.SUPPRESS,
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folders", type=Path, nargs="+", help="runs, or folders of them")
    parser.add_argument(
        "--env-id", help="the run's task, if it is module:ID. This lets that module be imported"
    )
    args = parser.parse_args(argv)
    runs = find_runs(args.folders)
    if not runs:
        parser.error("found no checkpoint.pt or policy.pt: name a run's folder")
    failures = 0
    for folder in runs:
        try:
            print(folder, upgrade(folder, args.env_id))
        except Exception as error:  # one damaged run must not hold up the others
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            print(f"error: cannot upgrade {folder}: {cause}", file=sys.stderr)
            failures += 1
    if failures:
        raise SystemExit(2)


if __name__ == "__main__":
    main()
