"""What a program written against the scripts can see of them. test_release.py holds it still.

python tests/release_surface.py CHECKOUT > tests/releases/NAME.json   # record a release
"""

import argparse
import contextlib
import csv
import importlib
import inspect
import io
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from trainers import ROOT, SCRIPTS, TRAINERS, read_json


def parser_of(module):
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        module.main(["--help"])
    return print_help.call_args.args[0]


def flags(module):
    """Each flag, with the number of its values and its choices."""
    return {
        name: [action.nargs, list(action.choices or [])]
        for action in parser_of(module)._actions
        for name in action.option_strings or ["positional"]
    }


def documented_names(module, checkout):
    """`__all__`, and whatever of the script its docstring or the docs put in backticks."""
    pages = [checkout / f"docs/{name}.md" for name in (module.__name__, "runs", "changing")]
    text = module.__doc__ + "".join(page.read_text("utf-8") for page in pages)
    source = inspect.getsource(module)
    quoted = set(re.findall(r"`(\w+(?:\.reward)?)`", text))
    own = {
        name for name in quoted if re.search(rf"(?m)^(def |class )?{name.split('.')[0]}\b", source)
    }
    return sorted(own | set(module.__all__))


def parameters(module, name):
    """[name, whether it may be left out, whether it may be given by place], or None for data."""
    value = module
    for part in name.split("."):
        value = getattr(value, part)
    if not callable(value) or getattr(value, "_is_protocol", False):
        return None
    return [
        [each.name, each.default is not each.empty or "VAR" in each.kind.name, each.kind < 3]
        for each in inspect.signature(value).parameters.values()
    ]


def flatten(content, prefix=""):
    flat = {}
    for key, value in content.items():
        nested = isinstance(value, dict) and value
        flat |= flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def outputs(module, folder):
    """The files of a smoke run, each with its columns or keys."""
    flag = "--run-dir" if module.__name__ in TRAINERS else "--out"
    module.main(["--smoke", flag, str(folder)])
    found = {}
    for path in sorted(folder.iterdir()):
        found[path.name] = []
        if path.suffix == ".json":
            found[path.name] = list(flatten(read_json(path)))
        elif path.suffix == ".csv":
            found[path.name] = next(csv.reader(path.read_text("utf-8-sig").splitlines()))
    return found


def stored_scores(module, folder):
    """What --evaluate says of a copy of the stored run."""
    shutil.copytree(ROOT / "tests/stored_runs/v1" / module.__name__, folder)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        module.main(["--evaluate", str(folder)])
    if module.__name__ == "dqn_btc":  # the random baseline is no score of the run's
        results = flatten(read_json(folder / "evaluation/results.json"))
        del results["format_version"]
        return {k: v for k, v in results.items() if type(v) in (int, float) and "random" not in k}
    rows = re.findall(r"(?m)^ *(\w+) +(-?[\d,.]+)$", printed.getvalue())
    return {name: float(value.replace(",", "")) for name, value in rows}


def stored_actions(module):
    """What the stored run's `load_policy` does with seeded observations."""
    policy = module.load_policy(ROOT / "tests/stored_runs/v1" / module.__name__)
    rng = np.random.RandomState(0)  # whose stream is frozen
    act = {
        "dqn_btc": lambda: policy([*rng.normal(0, 1, 10), rng.randint(2)]),
        "dqn_cartpole": lambda: policy(rng.normal(size=4).tolist()),
        "maddpg_mpe": lambda: policy({"adversary_1": rng.normal(size=16)})["adversary_1"],
        "dqn_hollow_knight": lambda: policy(
            rng.randint(rng.randint(1, 256), size=(4, 3, 43, 76), dtype="u1")
        ),
    }[module.__name__]
    return np.ravel([act() for _ in range(20)]).astype(float).round(5).tolist()


def record(checkout, scratch):
    sys.path.insert(0, str(checkout))
    for script in SCRIPTS:
        module = importlib.import_module(script)
        names = {name: parameters(module, name) for name in documented_names(module, checkout)}
        surface = {"flags": flags(module), "all": module.__all__, "names": names}
        surface["outputs"] = outputs(module, scratch / script)
        if script in TRAINERS:
            surface["scores"] = stored_scores(module, scratch / f"{script}-stored")
            surface["actions"] = stored_actions(module)
        yield script, surface


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        release = dict(record(Path(sys.argv[1]).resolve(), Path(folder)))
    # A line for each flag, name or file.
    text = json.dumps(release, indent=1)
    print(re.sub(r"\n {4,}|\n {3}(?=[]\d-])", " ", text))
