"""The environments that users bring: what lands in replay, and what the policy then takes."""

import numpy as np
import pytest
import torch
from cartpole_toys import KINDS, replay, results, transitions

import dqn_cartpole

SMALL = "--gamma 0.5 --total-timesteps 400 --num-envs 4 --n-step 1 --eval-episodes 3 "


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_observation_is_flattened(train, kind):
    _, observe, flat = KINDS[kind]
    folder = train(SMALL + f"--env-id Spaced-v0 --env-kwargs kind={kind}")
    stored = replay(folder)
    steps = stored["reward"].int().tolist()
    assert set(steps) == {1, 2, 3}
    assert stored["obs"].tolist() == [flat(t - 1) for t in steps]
    assert stored["next_obs"].tolist() == [flat(t) for t in steps]

    policy, (network, _) = dqn_cartpole.load_policy(folder), dqn_cartpole.load_network(folder)
    best = network(torch.tensor([flat(t) for t in range(3)], dtype=torch.float32)).argmax(dim=1)
    assert [policy(observe(t)) for t in range(3)] == (best + 5).tolist()


@pytest.mark.parametrize(
    "flags",
    [
        "--env-id Masked-v0",
        "--env-id Masked-v0 --env-kwargs as_list=True --explore-repeat 7",
        "--env-id SameStepMasked-v0",
    ],
)
def test_an_illegal_action_is_never_played_and_the_mask_is_stored(train, flags):
    folder = train(SMALL + flags)  # the environment itself fails on an illegal action
    stored = replay(folder)
    played = set(zip(stored["obs"].flatten().tolist(), stored["action"].tolist(), strict=True))
    assert played == {(t, action) for t in range(3) for action in range(3) if action != t}
    assert stored["next_mask"].equal(stored["next_obs"] != torch.arange(3))
    policy = dqn_cartpole.load_policy(folder)
    assert [policy([0], mask) for mask in np.eye(3, dtype=np.int8)] == [0, 1, 2]


def test_the_stored_mask_is_that_of_the_state_that_is_bootstrapped_from(train):
    stored = replay(train(SMALL + "--env-id SameStepMasked-v0 --n-step 3 --max-episode-steps 2"))
    assert set(stored["next_obs"].flatten().tolist()) == {1, 2}
    assert stored["next_mask"].equal(stored["next_obs"] != torch.arange(3))


def test_an_illegal_action_is_not_bootstrapped_from():
    mask = torch.tensor([[True, False], [True, True]])
    batch = dqn_cartpole.Batch(None, None, torch.zeros(2), None, torch.ones(2), mask)
    values = torch.tensor([[-3.0, 9], [-3, 9]])
    assert dqn_cartpole.td_target(batch, lambda _: values, lambda _: values).tolist() == [-3, 9]


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_a_users_vector_environment_leaves_only_true_transitions(train, mode):
    flags = SMALL + f"--env-id VectorCounter-v0 --env-kwargs mode={mode} --no-cut-returns "
    folder = train(flags + "--n-step 2")
    assert transitions(folder) == {(0, 1 + 1, 2, 0.25), (1, 2 + 1.5, 3, 0), (2, 3, 3, 0)}
    assert results(folder)["eval_return"] == 6

    folder = train(flags + "--max-episode-steps 2", "limited")  # which it does not take
    assert transitions(folder) == {(0, 1, 1, 0.5), (1, 2, 2, 0.5)}
    assert (results(folder)["eval_return"], results(folder)["eval_completed"]) == (3, 1)

    folder = train(flags + "--max-episode-steps 3", "just-enough")
    assert transitions(folder) == {(0, 1, 1, 0.5), (1, 2, 2, 0.5), (2, 3, 3, 0)}


def test_env_kwargs_last_through_a_resume_and_an_evaluation(train, capsys):
    folder = train(SMALL + '--env-id Counter --env-kwargs {"length":4}')
    dqn_cartpole.main(["--resume", str(folder), "--total-timesteps", "500"])
    assert results(folder)["eval_return"] == 10
    capsys.readouterr()
    dqn_cartpole.main(["--evaluate", str(folder), "--env-kwargs", "length=5"])
    assert capsys.readouterr().out.split()[:2] == ["eval_return", "15.0"]


@pytest.mark.parametrize(("obs_unit", "reward_unit"), [(1e4, 1e-4), (1e-8, 1e5)])
def test_the_general_setting_learns_in_any_units(train, obs_unit, reward_unit):
    units = f"--env-kwargs obs_unit={obs_unit} reward_unit={reward_unit}"
    folder = train(f"--env-id Chain-v0 --gamma 0.5 --total-timesteps 2000 {units}")
    assert results(folder)["eval_return"] == pytest.approx(10 * reward_unit)
    values = dqn_cartpole.load_network(folder)[0](torch.eye(3) * obs_unit)
    assert 0.1 < values.max() < 100


def test_the_seed_rules_an_environment_that_draws_from_the_global_generators(train):
    first, second = (replay(train(SMALL + "--env-id Noisy-v0", name))["obs"] for name in "ab")
    assert first.equal(second) and first.std() > 0.1


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--env-id Broken-v0 --env-kwargs where=obs", "the environment Broken-v0 gave"),
        ("--env-id Broken-v0 --env-kwargs where=reward", "the environment Broken-v0 gave"),
        ("--env-id Masked-v0 --env-kwargs width=4", "a flag for each of 3 actions"),
        ("--env-id NeedsExtra-v0", "pip install cogs"),
        ("--env-id Counter-v0 --env-kwargs colour=red", "colour"),
        ("--env-id Counter-v0 --env-kwargs length", "KEY=VALUE"),
        ("--env-id nowhere:Counter-v0", "No module named 'nowhere'"),
    ],
)
def test_a_faulty_environment_is_blamed_in_one_line(train, capsys, flags, reason):
    with pytest.raises(SystemExit, match=r"^2$"):
        train(flags)
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("error: ") and reason in last
