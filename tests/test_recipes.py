"""The diffs in docs/changes apply as the docs say, stay above the marked line, and run."""

import importlib
import re
import shutil
import subprocess

import gymnasium as gym
import numpy as np
import pytest
from trainers import ROOT, edited, weights

RECIPES = sorted((ROOT / "docs/changes").glob("*.diff"))
MARK = "\n# ==== Nothing below this line needs reading"


class Catch(gym.Env):
    """Has MinAtar's kind of screen, and pays for naming the row that is lit."""

    observation_space = gym.spaces.Box(0, 1, (10, 10, 4), bool)
    action_space = gym.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.row, screen = self.np_random.integers(3), np.zeros((10, 10, 4), bool)
        screen[3 * self.row] = True
        return screen, {}

    def step(self, action):
        reward = float(action == self.row)
        return self.reset()[0], reward, False, False, {}


gym.register("Catch-v0", Catch, max_episode_steps=10)


def apply(recipe, folder):
    """The script's name, and the text of a patched copy."""
    if not shutil.which("patch"):
        pytest.skip("patch is not installed")
    script = re.search(r"\+\+\+ b/(\w+)\.py", recipe.read_text("utf-8"))[1]
    copy = shutil.copy(ROOT / f"{script}.py", folder / "my_copy.py")
    subprocess.run(["patch", "--fuzz=0", copy, recipe], check=True)
    return script, copy.read_text("utf-8")


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_is_short_listed_and_above_the_line(recipe, tmp_path):
    script, text = apply(recipe, tmp_path)
    assert text.split(MARK)[1] == (ROOT / f"{script}.py").read_text("utf-8").split(MARK)[1]
    assert len(re.findall(r"(?m)^[+-]", recipe.read_text("utf-8"))) < 48
    assert f"(changes/{recipe.name})" in (ROOT / "docs/changing.md").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_changes_what_is_learnt_and_resumes(recipe, tmp_path):
    script, text = apply(recipe, tmp_path)
    mine = edited(script, tmp_path, {(ROOT / f"{script}.py").read_text("utf-8"): text})
    flags = ["--smoke", *["--env-id", "Catch-v0"] * ("minatar" in recipe.stem), "--run-dir"]
    mine.main([*flags, str(tmp_path / "mine")])
    importlib.import_module(script).main([*flags, str(tmp_path / "plain")])
    changed, plain = (weights(tmp_path / name / "policy.pt") for name in ("mine", "plain"))
    assert changed.isfinite().all() and not changed.equal(plain)
    mine.main(["--resume", str(tmp_path / "mine")])
    assert weights(tmp_path / "mine/policy.pt").equal(changed)
