"""What makes the five scripts one product: their dependencies, and that a lone copy runs."""

import ast
import importlib
import re
import shutil
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from trainers import ROOT, SCRIPTS, TRAINERS, finish, read_json, start, weights

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def source(script):
    return (ROOT / f"{script}.py").read_text(encoding="utf-8")


def inline_metadata(script):
    block = re.match(r"# /// script\n(.*?)# ///\n", source(script), re.S)[1]
    return tomllib.loads(re.sub(r"(?m)^# ?", "", block))


def test_the_scripts_pyproject_and_requirements_agree():
    wanted = set(map(Requirement, PROJECT["dependencies"]))
    blocks = [inline_metadata(script) for script in SCRIPTS]
    assert {Requirement(line) for block in blocks for line in block["dependencies"]} == wanted
    assert {block["requires-python"] for block in blocks} == {PROJECT["requires-python"]}
    lines = re.findall(r"(?m)^\w.*", (ROOT / "requirements.txt").read_text())
    pins = {pin.name: pin for pin in map(Requirement, lines)}
    for need in wanted:
        pin = pins[need.name]
        assert str(pin.specifier).removeprefix("==") in need.specifier
        assert (pin.marker, pin.extras) == (need.marker, need.extras)
    assert PROJECT["scripts"] == {name.replace("_", "-"): f"{name}:main" for name in SCRIPTS}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_imports_only_what_it_declares(script):
    declared = {Requirement(line).name for line in inline_metadata(script)["dependencies"]}
    providers = packages_distributions() | {"Xlib": ["python-xlib"]}
    for node in ast.walk(ast.parse(source(script))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", node.names[0].name).split(".")[0]
            if module not in sys.stdlib_module_names:
                assert declared & set(map(canonicalize_name, providers.get(module, [module])))


@pytest.mark.parametrize("script", TRAINERS)
def test_the_algorithm_comes_first(script):
    nodes = {getattr(node, "name", None): node for node in ast.parse(source(script)).body}
    above, _ = source(script).split("\n# ==== Nothing below this line needs reading")
    train = nodes["train"]
    assert nodes["td_target"].lineno <= 300
    assert train.end_lineno <= min(450, above.count("\n"))
    assert train.end_lineno - train.lineno + 1 <= 65
    inner = [node for node in ast.walk(train) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    assert inner == [train]


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_and_public_names(script, capsys):
    module = importlib.import_module(script)
    assert all(hasattr(module, name) for name in module.__all__)
    with pytest.raises(SystemExit, match=r"^0$"):
        module.main(["--help"])
    assert f"python {script}.py" in capsys.readouterr().out


@pytest.mark.parametrize("script", TRAINERS)
def test_the_same_seed_gives_the_same_run_in_another_process(script, tmp_path):
    shutil.copy(ROOT / f"{script}.py", tmp_path / "mine.py")
    output = finish(start("mine.py", "--smoke", "--seed", "3", cwd=tmp_path))
    (folder,) = (tmp_path / "runs").iterdir()
    assert f"__{script}__3__" in folder.name and folder.name in output
    config, results = read_json(folder / "config.json"), read_json(folder / "results.json")
    assert config["format_version"] == 1 and "torch" in config["versions"]
    assert results["train_seconds"] > 0
    importlib.import_module(script).main(["--smoke", "--seed", "3", "--run-dir", str(tmp_path)])
    assert weights(tmp_path / "policy.pt").equal(weights(folder / "policy.pt"))
