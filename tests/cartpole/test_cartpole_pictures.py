"""Observations that are pictures, or hold one."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from cartpole_toys import checkpoint, replay, results
from gymnasium import spaces
from PIL import Image

import dqn_cartpole
from dqn_cartpole import load_agent, load_policy
from rigs.gym_tasks import Rows


class Sign(Rows):
    """Like MiniGrid: a picture beside a number and a text. The number turns the answer."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode
        picture = spaces.Box(0, 255, (10, 10, 4), np.uint8)
        self.observation_space = spaces.Dict(
            by=spaces.Discrete(3), image=picture, mission=spaces.Text(9)
        )

    def show(self):
        by = self.np_random.integers(3)
        self.screen = 200 * super().show().astype(np.uint8)
        self.answer = (self.answer + by) % 3
        return {"by": by, "image": self.screen, "mission": "name it"}

    def render(self):
        return self.screen[..., :3] / 255  # in floats, as MinAtar's are


class Screen(Rows):
    """Has Atari's size."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(0, 255, (210, 160, 3), np.uint8)

    def show(self):
        screen = np.zeros((210, 160, 3), np.uint8)
        screen[70 * self.answer] = 255
        return screen


for kind in Sign, Screen:
    gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=10, disable_env_checker=True)
QUICK = "--gamma 0 --n-step 1 --num-envs 8 --total-timesteps 2400 --eval-episodes 10"


@pytest.mark.parametrize(
    ("shape", "dtype", "picture"),
    [
        ((10, 10, 10), bool, (1, 10, 10, 10)),
        ((7, 7, 3), np.uint8, (1, 7, 7, 3)),
        ((3, 64, 48), np.float32, (3, 64, 48, 1)),
        ((84, 84), np.uint8, (1, 84, 84, 1)),
        ((4, 96, 96, 3), np.uint8, (4, 96, 96, 3)),
        ((5, 99, 1), np.uint8, (1, 5, 99, 1)),
        ((30, 6), np.float32, None),
        ((3, 3, 2), np.int8, None),
        ((128,), np.uint8, None),
    ],
)
def test_what_counts_as_a_picture_and_that_its_rows_stay_rows(shape, dtype, picture):
    assert dqn_cartpole.picture_of(spaces.Box(0, 1, shape, dtype)) == picture
    if picture:
        encoder, seen = dqn_cartpole.PictureEncoder(picture), []
        encoder.layers.register_forward_pre_hook(lambda _, planes: seen.extend(planes))
        rows = torch.arange(picture[1]).float().view(-1, 1, 1).expand(picture)
        assert encoder(rows.reshape(1, -1)).numel() < 5000
        assert seen[0].equal(rows[0, :, :, 0].expand(1, picture[0] * picture[3], -1, -1))


def test_a_picture_is_learnt_through_a_convolution(train):
    folder = train(f"--env-id Rows-v0 {QUICK}")
    assert results(folder)["eval_return"] == 10 and replay(folder)["obs"].itemsize == 1
    assert any(isinstance(layer, torch.nn.Conv2d) for layer in load_agent(folder)[0].modules())


def test_a_picture_beside_a_number_and_a_text(train, capsys):
    folder = train(f"--env-id Sign-v0 {QUICK} --total-timesteps 6400 --capture-video")
    assert "does not see the observation's 'mission'" in capsys.readouterr().out
    assert results(folder)["eval_return"] == 10
    policy, env = load_policy(folder), Sign()
    assert all(policy(env.reset(seed=seed)[0]) == env.answer for seed in range(20))
    with Image.open(folder / "policy.gif") as gif:
        assert np.array(gif.convert("L")).max() == 200 and gif.size == (150, 150)


def test_a_large_pictures_replay_fits_and_no_pixel_is_huge(train):
    small = "--num-envs 2 --batch-size 4 --total-timesteps 40 --learning-starts 30"
    folder = train(f"--env-id Screen-v0 {small}")
    assert 0.9e9 < checkpoint(folder)["settings"]["buffer_size"] * 2 * 210 * 160 * 3 <= 1e9
    agent, _ = load_agent(folder)
    assert ((255 - agent.mean) / agent.std).max() < 3
