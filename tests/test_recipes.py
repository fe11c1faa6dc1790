"""The diffs in docs/changes apply as the docs say, leave the shared section alone, and run."""

import importlib
import re
import shutil
import subprocess

import pytest
from trainers import ROOT, weights, with_recipe

from tools.apply_recipe import patched

RECIPES = sorted((ROOT / "docs/changes").glob("*.diff"))
MARK = "\n# ---- The run folder: the same text"


FLAGS = {"nearby": ["--env-id", "simple_spread"]}
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)


@each_recipe
def test_a_recipe_is_listed_and_applies_with_either_tool(recipe, tmp_path):
    assert f"(changes/{recipe.name})" in (ROOT / "docs/changing.md").read_text("utf-8")
    diff = recipe.read_text("utf-8")
    script = ROOT / re.search(r"\+\+\+ b/(\S+)", diff)[1]
    text = patched(script.read_text("utf-8"), diff)
    assert text.split(MARK)[1] == script.read_text("utf-8").split(MARK)[1]
    with pytest.raises(ValueError, match="has changed near"):
        patched("", diff)
    if shutil.which("patch"):
        copy = shutil.copy(script, tmp_path / "my_copy.py")
        subprocess.run(["patch", "--fuzz=0", copy, recipe], check=True)
        assert copy.read_text("utf-8") == text


@pytest.mark.slow
@each_recipe
def test_a_recipe_changes_what_is_learnt_and_resumes(recipe, tmp_path):
    mine = with_recipe(recipe.stem, tmp_path)
    flags = ["--smoke", *FLAGS.get(recipe.stem, []), "--run-dir"]
    mine.main([*flags, str(tmp_path / "mine")])
    importlib.import_module(mine.SCRIPT).main([*flags, str(tmp_path / "plain")])
    changed, plain = (weights(tmp_path / name / "policy.pt") for name in ("mine", "plain"))
    assert changed.isfinite().all() and not changed.equal(plain)
    mine.main(["--resume", str(tmp_path / "mine")])
    assert weights(tmp_path / "mine/policy.pt").equal(changed)
