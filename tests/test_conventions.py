"""What makes the five scripts one product: their dependencies, and that a lone copy runs."""

import ast
import importlib
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from trainers import ROOT, SCRIPTS, TRAINERS, finish, read_json, start, weights

from tools import upgrade_run

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def source(script):
    return (ROOT / f"{script}.py").read_text(encoding="utf-8")


def inline_metadata(script):
    block = re.match(r"# /// script\n(.*?)# ///\n", source(script), re.S)[1]
    return tomllib.loads(re.sub(r"(?m)^# ?", "", block))


def test_the_scripts_pyproject_and_requirements_agree():
    wanted = set(map(Requirement, PROJECT["dependencies"]))
    for block in map(inline_metadata, SCRIPTS):
        assert block["requires-python"] == PROJECT["requires-python"]
        assert all(x in wanted for x in map(Requirement, block["dependencies"]) if x.specifier)
    lines = re.findall(r"(?m)^\w.*", (ROOT / "requirements.txt").read_text())
    pins = {pin.name: pin for pin in map(Requirement, lines)}
    for need in wanted:
        pin = pins[need.name]
        assert str(pin.specifier).removeprefix("==") in need.specifier
        assert (pin.marker, pin.extras) == (need.marker, need.extras)
    assert all(PROJECT["scripts"][x.replace("_", "-")] == f"{x}:main" for x in SCRIPTS)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_imports_only_what_it_declares(script):
    declared = {Requirement(line).name for line in inline_metadata(script)["dependencies"]}
    declared |= {"numpy", "pillow"} if "matplotlib" in declared else set()  # which it brings
    declared |= {"gymnasium", "pettingzoo"} if "mpe2" in declared else set()
    providers = packages_distributions() | {"Xlib": ["python-xlib"]}
    for node in ast.walk(ast.parse(source(script))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", node.names[0].name).split(".")[0]
            if module not in sys.stdlib_module_names:
                assert declared & set(map(canonicalize_name, providers.get(module, [module])))


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_shows_commands(script, capsys):
    module = importlib.import_module(script)
    with pytest.raises(SystemExit, match=r"^0$"):
        module.main(["--help"])
    assert f"python {script}.py" in capsys.readouterr().out


def run_with_a_log_left_open(script, folder, *flags):
    """Run a copy that writes a file of its own, and leaves it to Python to close at exit."""
    start_of_run = 'if __name__ == "__main__":'
    own_lines = 'LOG = open("mine.log", "w")\nLOG.write("kept")\n'
    text = source(script).replace(start_of_run, own_lines + start_of_run)
    (folder / "mine.py").write_text(text, "utf-8")
    output = finish(start("mine.py", *flags, cwd=folder))
    assert (folder / "mine.log").read_text() == "kept"
    return output


@pytest.mark.slow
def test_a_copy_of_spectra_plot_runs_alone(tmp_path):
    assert "4 of 4 drawn" in run_with_a_log_left_open("spectra_plot", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("script", TRAINERS)
def test_the_same_seed_gives_the_same_run_in_another_process(script, tmp_path):
    output = run_with_a_log_left_open(script, tmp_path, "--smoke", "--seed", "3")
    (folder,) = (tmp_path / "runs").iterdir()
    assert f"__{script}__3__" in folder.name and folder.name in output
    config, results = read_json(folder / "config.json"), read_json(folder / "results.json")
    assert config["format_version"] == upgrade_run.FORMATS[script] and "torch" in config["versions"]
    assert results["train_seconds"] > 0
    importlib.import_module(script).main(["--smoke", "--seed", "3", "--run-dir", str(tmp_path)])
    assert weights(tmp_path / "policy.pt").equal(weights(folder / "policy.pt"))
