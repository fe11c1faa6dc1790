"""What the suites that cover every trainer need to know about each."""

import csv
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from tools import apply_recipe, upgrade_run

ROOT = Path(__file__).resolve().parent.parent
TRAINERS = ["dqn_btc", "dqn_cartpole", "maddpg_mpe", "dqn_hollow_knight"]
SCRIPTS = [*TRAINERS, "spectra_plot"]


def budget(folder, times):
    """The flag that gives a run this many times its present budget."""
    settings = read_json(folder / "config.json")["settings"]
    name = "epochs" if "epochs" in settings else "total_timesteps"
    return ["--" + name.replace("_", "-"), str(settings[name] * times)]


def read_json(path):
    def refuse(constant):
        raise AssertionError(f"{path} holds {constant}, which is not JSON")

    return json.loads(path.read_bytes(), parse_constant=refuse)


def contents(folder):
    files = (path for path in folder.iterdir() if path.is_file() and path.name != ".lock")
    return {path.name: path.read_bytes() for path in files}


def logged_steps(folder):
    with (folder / "metrics.csv").open(newline="") as file:
        return [int(row["step"]) for row in csv.DictReader(file)]


def weights(path):
    """Every float in a saved file, as one vector."""

    def walk(value):
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            yield value.flatten()
        elif isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                yield from walk(item)

    return torch.cat(list(walk(torch.load(path, weights_only=True))))


def load(text, folder):
    (folder / "mine.py").write_text(text, "utf-8")
    spec = importlib.util.spec_from_file_location("mine", folder / "mine.py")
    module = sys.modules["mine"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def edited(script, folder, edits):
    """A copy of the script as a module, with each old text of `edits` replaced by the new."""
    text = (ROOT / f"{script}.py").read_text("utf-8")
    for old, new in edits.items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return load(text, folder)


def with_recipe(name, folder):
    diff = (ROOT / f"docs/changes/{name}.diff").read_text("utf-8")
    script = ROOT / re.search(r"\+\+\+ b/(\S+)", diff)[1]
    return load(apply_recipe.patched(script.read_text("utf-8"), diff), folder)


def stored_run(name, folder):
    """A copy of a run in tests/stored_runs, in today's format."""
    run = shutil.copytree(ROOT / "tests/stored_runs" / name, folder / "run")
    upgrade_run.main([str(run)])
    return run


def current_run(script, folder):
    """A copy of a stored run that today's script opens without a recipe."""
    name = "v3/hollow_knight" if script == "dqn_hollow_knight" else f"v2/{script}"
    return stored_run(name, folder)


def script_of(run, folder):
    """The script that an upgrade left in the run, which may have a recipe; or else today's."""
    if (run / "script.py").exists():
        return load((run / "script.py").read_text("utf-8"), folder)
    return importlib.import_module(read_json(run / "config.json")["script"])


def start(*words, cwd=None, **variables):
    """Python with these arguments, with no display and nothing of the project on its path."""
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "PYTHONPATH")
    env = {name: value for name, value in os.environ.items() if name not in hidden} | variables
    command, pipe = [sys.executable, *map(str, words)], subprocess.PIPE
    return subprocess.Popen(
        command, cwd=cwd, env=env, stdout=pipe, stderr=subprocess.STDOUT, errors="replace"
    )


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, output
    assert "Traceback" not in output, output
    return output
