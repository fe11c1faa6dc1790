"""What the flags accept, and how they refuse."""

import sys

import pytest
from maddpg_toys import setup

import maddpg_mpe as m

ECHO = "--env-id maddpg_toys:Echo"


@pytest.mark.parametrize(
    "words",
    [
        ["N=4", "on=True", "off=false", "mode=a=b", "size=[1,2]"],
        ['{"N": 4, "on": true, "off": false, "mode": "a=b", "size": [1, 2]}'],
    ],
)
def test_env_kwargs(words):
    expected = {"N": 4, "on": True, "off": False, "mode": "a=b", "size": [1, 2]}
    assert m.parse_args(["--env-kwargs", *words]).env_kwargs == expected


@pytest.mark.parametrize(
    ("flags", "team"),
    [
        ("", "adversary_0 adversary_1 adversary_2"),
        ("--team agent adversary_1", "adversary_1 agent_0"),
        ("--env-id simple_adversary", "agent_0 agent_1"),
        ("--env-id simple_crypto", "bob_0 alice_0"),
        ("--env-id simple_push --opponent learning", "adversary_0 agent_0"),
        ("--env-id simple_world_comm", "leadadversary_0 adversary_0 adversary_1 adversary_2"),
        ("--env-id mpe2:simple_push_v3", "adversary_0 agent_0"),
        ("--env-id mpe2.simple_push_v3:parallel_env --team agent", "agent_0"),
    ],
)
def test_who_learns(flags, team):
    _, agents, seats, opponents = setup(*flags.split())
    assert [agents[seat].name for seat in seats] == team.split()
    assert sorted(seats + opponents.seats.tolist()) == list(range(len(agents)))


@pytest.mark.parametrize(
    ("flags", "share"), [("", 0.25), ("--random-fraction 0", 0), ("--env-id simple_spread", 0)]
)
def test_only_predators_start_with_a_long_random_phase(flags, share):
    assert m.parse_args(flags.split()).random_fraction == share


def test_a_module_in_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "my_game.py").write_text("from maddpg_toys import Echo as make")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    assert [agent.kind for agent in setup("--env-id", "my_game:make")[1]] == ["discrete", "box"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--env-id simple_tag_v3", "simple_tag_v4"),
        ("--env-id no_such_module:env", "module:name, with no .py"),
        ("--env-kwargs continuous_actions=no", "true or false"),
        ("--opponent learning --team wolf", "starts no name"),
        ("--env-id mpe2.simple_v3:env", "turn-based"),
        ("--env-id builtins:dict", "no ParallelEnv"),
        ("--env-kwargs N=4", "unexpected keyword argument 'N'"),
        ("--env-kwargs N", "KEY=VALUE"),
        ("--env-kwargs [1]", "KEY=VALUE"),
        ("--env-kwargs max_cycles=long", "number of steps"),
        ("--env-kwargs max_cycles=NaN", "KEY=VALUE"),
        ("--env-kwargs num_adversaries=0", "no agent to train"),
        ("--env-id simple_spread --env-kwargs local_ratio=2", "between 0 and 1"),
        ("--team wolf", "adversary_0, adversary_1"),
        ("--opponent rnadom", "not random, learning or a run's folder"),
        ("--total-timesteps 64", "before learning starts"),
        (f"{ECHO} --capture-video", "draws no frames"),
        (f"{ECHO} --env-kwargs flaw=photo", "120,000 numbers"),
        (f"{ECHO} --env-kwargs flaw=text", "of fixed size"),
        (f"{ECHO} --env-kwargs flaw=untrue", "must observe 4 numbers"),
        (f"{ECHO} --env-kwargs flaw=unbounded", "bounded"),
        (f"{ECHO} --env-kwargs flaw=multi", "MultiDiscrete"),
        (f"{ECHO} --env-kwargs flaw=nan", "reward that is not finite"),
        (f"{ECHO} --env-kwargs flaw=unpaid", "slider got no reward"),
        ("--features nearby", "is for simple_spread"),
    ],
)
def test_refusals(tmp_path, capsys, flags, words):
    with pytest.raises(SystemExit) as stop:
        m.main(["--smoke", "--run-dir", str(tmp_path), *flags.split()])
    message = capsys.readouterr().err.partition("error: ")[2]
    assert stop.value.code == 2 and words in message and len(message.splitlines()) <= 2
