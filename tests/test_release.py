"""Every release in tests/releases still holds: anything may be added, and nothing taken away."""

import importlib

import pytest
import release_surface as surface
from trainers import ROOT, SCRIPTS, TRAINERS, read_json

RELEASES = sorted((ROOT / "tests/releases").glob("*.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)


def load(release, script):
    return importlib.import_module(script), read_json(release)[script]


@pytest.mark.parametrize("script", SCRIPTS)
def test_flags(release, script):
    module, then = load(release, script)
    now = surface.flags(module)
    for flag, (nargs, choices) in then["flags"].items():
        assert now[flag][0] == nargs, flag
        assert not now[flag][1] or set(choices) <= set(now[flag][1]), flag


@pytest.mark.parametrize("script", SCRIPTS)
def test_names_and_the_calls_that_they_take(release, script):
    module, then = load(release, script)
    assert set(then["all"]) <= set(module.__all__)
    for name, old in then["names"].items():
        new = surface.parameters(module, name)
        if old is None:
            continue
        by_place = [each[0] for each in old if each[2]]
        assert [each[0] for each in new if each[2]][: len(by_place)] == by_place, name
        assert {each[0] for each in old} <= {each[0] for each in new}, name
        required = {each[0] for each in old if not each[1]}
        assert {each[0] for each in new if not each[1]} <= required, name


@pytest.mark.parametrize("script", SCRIPTS)
def test_files_columns_and_keys(release, script, tmp_path):
    module, then = load(release, script)
    now = surface.outputs(module, tmp_path)
    for file, old in then["outputs"].items():
        assert set(old) <= set(now[file]), file
        if file.endswith(".csv"):
            assert [column for column in now[file] if column in old] == old, file


@pytest.mark.parametrize("script", TRAINERS)
def test_a_stored_run_keeps_its_scores_and_its_actions(release, script, tmp_path):
    module, then = load(release, script)
    now = surface.stored_scores(module, tmp_path / "run")
    assert {name: now[name] for name in then["scores"]} == pytest.approx(then["scores"])
    assert surface.stored_actions(module) == pytest.approx(then["actions"], abs=1e-4)
