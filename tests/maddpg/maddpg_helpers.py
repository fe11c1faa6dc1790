"""Runs of maddpg_mpe.py, and games that break its rules."""

import json
import random
from contextlib import closing
from unittest.mock import patch

import numpy as np
import torch
from gymnasium.spaces import Box, Text

import maddpg_mpe as m
from rigs.maddpg_games import Signs


def game(name="Signs", module="rigs.maddpg_games", **kwargs):
    return ["--env-id", f"{module}:{name}", "--env-kwargs", json.dumps(kwargs)]


def mpe(task, **kwargs):
    return ["--env-id", task, "--env-kwargs", json.dumps({"max_cycles": 4} | kwargs)]


def call(*flags, script=m):
    with patch.object(script.Run, "draw_curves"):  # which takes longer than the run
        script.main([str(word) for word in flags])


def smoke(folder, *flags, script=m):
    brief = ["--smoke", "--total-timesteps", 100, "--run-dir", folder]
    call(*brief, *flags, script=script)
    return json.loads((folder / "results.json").read_text())


def parts(folder):
    return m.load_file(folder / "checkpoint.pt")["parts"]


def replay(folder):
    return m.Batch(*parts(folder)["replay"][3:])


def task_of(*flags):
    return m.inspect_task(m.parse_args([*flags, "--smoke"]))


def sides(*flags):
    return m.pick_sides(m.parse_args([*flags]), task_of(*flags).agents)


def build(*flags, script=m):
    """New networks, and a batch of two steps of random play."""
    args = script.parse_args([*flags])
    agents = script.describe_agents(args)
    seats, opponents = script.pick_sides(args, agents)
    torch.manual_seed(0)
    team = script.Team(agents, seats, 16, args.share_weights)
    players = script.Players(team, opponents, script.Critics(team, 16, args.critic == "central"))
    at_random, memory = m.Players(m.Team(agents, seats), opponents), m.ReplayBuffer(32, seats, 0.9)
    with closing(m.Copies(args, agents, 16)) as envs:
        envs.reset(0, 16)
        for _ in range(2):
            view = players.view(envs)
            team.see.include(*view)
            action = at_random(*view)
            step = envs.step(action.numpy())
            reward = torch.tensor(step.reward[:, seats]).float()
            after = torch.tensor(step.next_obs), torch.tensor(step.next_legal)
            memory.add(m.Batch(*view, action, reward, torch.full_like(reward, 0.9), *after))
    return players, m.Batch(*memory.columns)


def loss_inputs(players, batch):
    seen = players.team.see(batch.obs, batch.legal)
    return seen, batch.action, batch.legal[:, players.team.seats], players


class Flawed(Signs):
    opened = 0

    def __init__(self, flaw=None):
        super().__init__(lives=(3, 3))
        self.flaw, self.tilt = flaw, random.random() + np.random.rand()
        self.sees = {"photo": Box(0, 1, (200, 200)), "text": Text(5)}.get(flaw, self.sees)
        Flawed.opened += 1
        if flaw == "nameless":
            del self.possible_agents
        if flaw == "dollars":
            self.possible_agents = list(np.array(["bid_$5_$10", "ask"]))

    def action_space(self, agent):
        return Box(0, np.inf) if self.flaw == "unbounded" else super().action_space(agent)

    def view(self):
        obs, infos = super().view()
        if self.flaw == "careless":  # it ignores its seed
            return {name: x + self.tilt * random.random() for name, x in obs.items()}, None
        if self.flaw == "photo":
            return dict.fromkeys(obs, np.zeros(self.sees.shape, "f")), infos
        spoilt = {"unseen": None, "short": [0], "nan": [np.nan] * 3}
        masks = {"waits": [0, 0, 0], "short mask": [1]}
        obs |= {"player_0": spoilt[self.flaw]} if self.flaw in spoilt else {}
        infos |= {"player_0": {"action_mask": masks[self.flaw]}} if self.flaw in masks else {}
        return obs, infos

    def reset(self, seed=None, options=None):
        first = super().reset(seed)
        self.agents = self.agents[:1] if self.flaw == "late" else self.agents
        return first[0] if self.flaw == "no infos" else first

    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        self.agents = self.possible_agents[:] if self.flaw == "late" else self.agents
        return obs, rewards | ({"player_0": np.inf} if self.flaw == "inf" else {}), *rest

    def close(self):
        Flawed.opened -= 1


def flawed(flaw):
    return game("Flawed", "maddpg_helpers", flaw=flaw)
