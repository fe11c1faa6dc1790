"""The games behind the docs' figures keep the rules that the docs give them."""

import hollow_knight_baselines as baselines
import numpy as np
import pytest
from hollow_knight_hard import HardArena
from PIL import Image
from trainers import read_json

import dqn_hollow_knight as hk


def hard_fight():
    env = hk.BossFight(arena := HardArena(0, 9), hk.parse_args(["--practice"]))
    env.reset()
    return env, arena


def test_in_the_hard_arena_keys_act_one_step_late():
    (env, arena), moved = hard_fight(), []
    for move in ("right", "", ""):
        before = arena.duel.knight.x
        env.step((hk.MOVES.index(move), 0))
        moved.append(arena.duel.knight.x - before)
    assert moved == pytest.approx([0, 350 * hk.STEP_SECONDS, 0])


def test_the_hard_arenas_boss_has_one_colour_at_the_scenerys_brightness():
    (_, arena), colours = hard_fight(), set()
    arena.motes, arena.drifts, arena.camera = arena.motes[:0], arena.drifts[:0], 0
    for pose in hk.POSES:
        next(arena.duel.hold_pose(pose, 1))
        frame = arena.grab()
        colours.add(tuple(frame[round((hk.FLOOR - 28) * 0.3), round(arena.duel.boss.x * 0.3)]))
    (colour,) = colours
    scenery = np.asarray(Image.fromarray(frame[30:186]).convert("L"))
    assert np.dot(colour, [0.299, 0.587, 0.114]) == pytest.approx(scenery.mean(), abs=8)
    assert scenery.std() == pytest.approx(40, abs=5)


def test_the_hard_arena_is_scored_truly_from_its_pixels():
    env, duels = hk.BossFight(arena := HardArena(0, 9), hk.parse_args(["--practice"])), []

    def policy(obs):
        duels.append(arena.duel)
        move, act = baselines.dodge(arena.duel, None)
        return hk.MOVES.index(move), env.acts.index(act)

    episode, duel = hk.play(env, policy), duels[-1]
    truth = 25 * (1 - duel.health / 42) - 2 * (9 - duel.masks) + (1 if duel.masks else -1)
    assert sum(episode.rewards) == pytest.approx(truth, abs=0.1)


@pytest.fixture
def atari():
    pytest.importorskip("ale_py")
    import hollow_knight_atari

    return hollow_knight_atari


@pytest.mark.parametrize("game", ["boxing", "kungfumaster", "mspacman", "pong"])
def test_the_two_heads_reach_all_of_a_games_actions_and_no_others(atari, game):
    env = atari.Atari(game, [0], by_life=True)
    assert {action for pair in env.actions for action in pair} == {*env.ale.getMinimalActionSet()}


def test_training_ends_with_a_life_and_a_score_is_a_whole_games_raw_points(atari):
    env = atari.Atari("mspacman", [0], by_life=True)
    life = hk.play(env, lambda obs: (3, 0))
    assert life.terminated and not env.ale.game_over()
    assert set(life.rewards) == {0, 1} and env.score == 10 * sum(life.rewards)
    env = atari.Atari("mspacman", [0], by_life=False)
    (points,) = atari.score(env, lambda obs: (3, 0), games=1, epsilon=0)
    assert env.ale.game_over() and points >= 10 * sum(life.rewards)


def test_the_atari_benchmark_writes_a_run_folder(atari, tmp_path):
    atari.main(["--game", "SpaceInvaders", "--smoke", "--run-dir", str(tmp_path)])
    results = read_json(tmp_path / "results.json")
    assert results["eval_return"] == np.mean(results["scores"]) and results["updates"] > 0
    with pytest.raises(hk.UsageError, match="plays spaceinvaders"):
        atari.main(["--game", "Pong", "--resume", str(tmp_path)])
    with pytest.raises(hk.UsageError, match="kung_fu_master"):
        atari.main(["--game", "KungFu"])
