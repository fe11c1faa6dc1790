"""The networks that a student would try, each in an edited copy."""

import numpy as np
import pytest
import torch
from cartpole_toys import checkpoint, results
from trainers import edited

FIRST_LAYER = "            nn.Linear(obs_size, hidden_size),\n"


def run(module, folder, *flags):
    module.main(["--smoke", "--run-dir", str(folder), "--eval-episodes", "5", *flags])
    return folder


def test_batch_norm_follows_into_the_target_and_acts_on_one_observation(tmp_path):
    layer = FIRST_LAYER + "            nn.BatchNorm1d(hidden_size),\n"
    module = edited("dqn_cartpole", tmp_path, {FIRST_LAYER: layer})
    folder = run(module, tmp_path / "run", "--num-envs", "1", "--total-timesteps", "300")
    online, target = (checkpoint(folder)["parts"][name] for name in ("online", "target"))
    assert target["body.1.running_mean"].equal(online["body.1.running_mean"])
    assert target["body.1.running_mean"].any()
    assert online["body.1.num_batches_tracked"] == results(folder)["updates"]
    assert module.load_policy(folder)(np.zeros(4)) in (0, 1)


def test_dropout_is_on_in_an_update_and_off_in_a_greedy_policy(tmp_path):
    layer = FIRST_LAYER + "            nn.Dropout(0.9),\n"
    module = edited("dqn_cartpole", tmp_path, {FIRST_LAYER: layer})
    modes = set()

    def note(layer, inputs):
        if isinstance(layer, torch.nn.Dropout):
            modes.add((layer.training, torch.is_grad_enabled()))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        policy = module.load_policy(run(module, tmp_path / "run"))
        observations = np.random.default_rng(0).normal(0, 0.1, (30, 4))
        assert list(map(policy, observations)) == list(map(policy, observations))
    assert modes == {(True, True), (False, False)}


PLAIN = """class QNetwork(nn.Sequential):
    def __init__(self, inputs, outputs, width):
        super().__init__(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


class Unused(nn.Module):"""


def test_a_plain_module_trains_resumes_and_loads(tmp_path):
    module = edited("dqn_cartpole", tmp_path, {"class QNetwork(nn.Module):": PLAIN})
    folder = run(module, tmp_path / "run")
    before = checkpoint(folder)["parts"]["online"]
    module.main(["--resume", str(folder), "--total-timesteps", "1500"])
    after = checkpoint(folder)["parts"]["online"]
    assert list(after) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert not after["0.weight"].equal(before["0.weight"])
    assert module.load_policy(folder)(np.zeros(4)) in (0, 1)


def test_a_wrapper_in_make_envs_reaches_replay_and_the_score(tmp_path):
    new = "    return gym.wrappers.vector.ClipReward(envs, 0, 0.5)\n"
    module = edited("dqn_cartpole", tmp_path, {"    return envs\n": new})
    folder = run(module, tmp_path / "run", "--n-step", "1", "--max-episode-steps", "4")
    assert checkpoint(folder)["parts"]["replay"]["reward"].unique().tolist() == [0.5]
    assert results(folder)["eval_return"] == pytest.approx(2)


def test_a_wrapper_that_turns_bytes_into_fractions_keeps_them_in_replay(tmp_path):
    new = "    return gym.wrappers.vector.TransformObservation(envs, lambda obs: obs / 400)\n"
    module = edited("dqn_cartpole", tmp_path, {"    return envs\n": new})
    folder = run(module, tmp_path / "run", "--env-id", "Spaced-v0", "--env-kwargs", "kind=grid")
    assert checkpoint(folder)["parts"]["replay"]["obs"][:, 3].unique().tolist() == [0.5]
