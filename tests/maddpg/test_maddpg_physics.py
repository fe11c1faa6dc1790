"""The batched physics against mpe2 itself."""

import json

import numpy as np
import pytest
import torch
from maddpg_toys import setup

import maddpg_mpe as m

CASES = [
    ("simple_tag", {}),
    ("simple_tag", {"num_good": 3, "num_adversaries": 2, "num_obstacles": 4, "max_cycles": 9}),
    ("simple_tag", {"num_adversaries": 1, "num_obstacles": 0, "continuous_actions": False}),
    ("simple_spread", {}),
    ("simple_spread", {"N": 6, "local_ratio": 0.2, "max_cycles": 9}),
    ("simple_spread", {"N": 1}),
    ("simple_spread", {"N": 2, "continuous_actions": False}),
]


def put(worlds, copies):
    for i, env in enumerate(copies.envs):
        world = env.unwrapped.world
        for entity, z in zip(world.entities, [*worlds.pos[i], *worlds.landmarks[i]], strict=True):
            entity.state.p_pos = np.array([z.real, z.imag])
        for agent, z in zip(world.agents, worlds.vel[i], strict=True):
            agent.state.p_vel = np.array([z.real, z.imag])


@pytest.mark.parametrize(("task", "kwargs"), CASES)
def test_whole_episodes_agree_with_mpe2(task, kwargs):
    args, agents, _, _ = setup("--env-id", task, "--env-kwargs", json.dumps(kwargs))
    scales = np.array([0.1, 0.1, 0.2, 0.3, 0.5, 1, 1, 1.2, 3])[:, None]  # crowded to out of bounds
    worlds = m.make_envs(args, agents, len(scales))
    assert isinstance(worlds, m.Particles)
    # The public parallel_env, with its checks, and not the script's own way to make one.
    make = m.MPE[args.env_id].parallel_env
    copies = m.Copies([make(**{"continuous_actions": True} | kwargs) for _ in scales], agents)
    worlds.reset(len(scales), seed=1)
    copies.reset(len(scales), seed=1)
    worlds.pos *= scales
    worlds.landmarks *= scales
    put(worlds, copies)

    torch.manual_seed(0)
    everyone, touches = m.Team(agents, list(range(len(agents)))), 0
    while copies.playing:
        action = everyone(torch.zeros(len(scales), 1)).numpy()
        ours, theirs = worlds.step(action), copies.step(action)
        for name, mine, reference in zip(ours._fields, ours, theirs, strict=True):
            assert mine.shape == reference.shape
            np.testing.assert_allclose(mine, reference, rtol=0, atol=1e-4, err_msg=name)
        touches += worlds.touching().sum()
    assert worlds.steps == kwargs.get("max_cycles", 25)
    assert touches > 0 or len(agents) == 1


@pytest.mark.parametrize("task", ["simple_tag", "simple_spread"])
def test_episodes_start_as_in_mpe2(task):
    args, agents, _, _ = setup("--env-id", task)
    ours, env = m.make_envs(args, agents, 0).reset(20_000, seed=0), m.make_env(args)
    theirs = np.array([m.pad(env.reset(seed=seed)[0], agents)[0] for seed in range(1500)])
    np.testing.assert_allclose(ours.mean(axis=0), theirs.mean(axis=0), atol=0.09)
    spreads = [obs.var(axis=0).mean(axis=0) for obs in (ours, theirs)]
    np.testing.assert_allclose(*spreads, rtol=0.1)


def test_bodies_on_one_spot_give_no_nan():
    worlds = m.Spread()
    worlds.reset(1, seed=0)
    worlds.pos[:] = 0
    assert np.isfinite(worlds.step(np.zeros((1, 3, 2))).obs).all()


@pytest.mark.parametrize("kwarg", ["terminate_on_success=true", "num_agent_neighbors=1"])
def test_arguments_that_are_not_modelled_use_mpe2(kwarg):
    args, agents, _, _ = setup("--env-kwargs", kwarg)
    assert isinstance(m.make_envs(args, agents, 1), m.Copies)


def test_random_prey_pushes_uniformly_in_all_four_directions():
    args, agents, seats, prey = setup()
    torch.manual_seed(0)
    force = m.joint_action(torch.zeros(4000, 4, 16), m.Team(agents, seats), prey)[:, 3].numpy()
    for axis in force.T:
        np.testing.assert_allclose(np.histogram(axis, 4, (-1, 1))[0], 1000, rtol=0.1)
    env, directions = m.make_env(args), set()
    for push in force[:30]:
        env.reset(seed=0)
        idle = dict.fromkeys(env.agents, np.zeros(5, np.float32))
        velocity = env.step(idle | {"agent_0": agents[3].to_env(push)})[0]["agent_0"][:2]
        np.testing.assert_allclose(velocity, 0.4 * push, atol=1e-5)
        directions.add(tuple(np.sign(velocity)))
    assert len(directions) == 4
