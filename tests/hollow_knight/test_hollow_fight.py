"""The referee, the controls, the restart and the arena's rules, all without a window."""

import sys

import hollow_knight_baselines as baselines
import numpy as np
import pytest
from PIL import Image

import dqn_hollow_knight as hk


def judge(readings, masks=9, boss=1.0):
    referee = hk.Referee(masks)
    referee.boss = boss
    return [round(referee.judge(hk.Hud(*reading)), 6) for reading in readings], referee.won


def test_hits_and_wounds_pay_once_when_a_second_reading_agrees():
    readings = [(9, None), (9, 0.9), (9, 0.9), (8, 0.9), (8, 0.9), (8, 0.9), (6, 0.8), (6, 0.8)]
    assert judge(readings) == ([0, 0, 2.5, 0, -2, 0, 0, -1.5], None)


@pytest.mark.parametrize("glitch", [(0, None), (1, 0.01), (9, 1.0), (2, None)])
@pytest.mark.parametrize("steady", [(7, 0.6), (2, 0.1), (1, 0.1)])
def test_one_wrong_frame_changes_nothing(glitch, steady):
    readings = [steady] * 3 + [glitch] + [steady] * 5
    rewards, won = judge(readings, masks=steady[0], boss=0.55 if steady[1] < 0.5 else 1)
    assert (rewards[2:], won) == ([0] * 7, None)


def test_a_whiteout_is_neither_a_win_nor_a_loss():
    rewards, won = judge([(5, 0.1)] * 2 + [(0, None)] * 8 + [(5, 0.1)] * 2, masks=5, boss=0.3)
    assert (rewards[2:], won) == ([0] * 10, None)


def test_a_bar_that_goes_is_a_win_only_if_it_was_low():
    assert judge([(9, 0.2)] * 2 + [(9, None)] * 3, boss=0.3) == ([0, 2.5, 0, 0, 6], True)
    assert judge([(9, 0.6)] * 2 + [(9, None)] * 8)[1] is None
    assert judge([(9, None)] * 20) == ([0] * 20, None)


def test_after_small_hits_a_bar_that_blinks_at_a_fifth_is_no_win():
    assert judge([(9, 0.2)] * 2 + [(9, None)] * 5, boss=0.22)[1] is None


def test_a_last_blow_and_its_flash_are_a_win_even_on_the_last_mask():
    readings = [(1, 0.02)] * 2 + [(1, None)] * 2 + [(0, None)] * 4 + [(1, None)] * 3
    rewards, won = judge(readings, masks=1, boss=0.04)
    assert (sum(rewards), won) == (2, True)


def test_one_covered_mask_is_no_blow_and_hides_no_later_one():
    rewards, _ = judge([(masks, None) for masks in (9, 1, 1, 9, 9, 8, 8, 7, 7)])
    assert rewards == [0, 0, 0, 0, 0, 0, -2, 0, -2]


def test_a_speck_that_looks_like_a_bar_pays_nothing():
    assert judge([(9, 0.01)] * 5 + [(9, None)] * 5) == ([0] * 10, None)
    assert judge([(9, 0.8), *[(9, None)] * 3, (9, 0.8)]) == ([0] * 5, None)


def test_losing_the_last_masks_is_a_loss():
    assert judge([(0, None)] * 3, masks=2) == ([0, 0, -5], False)


@pytest.mark.parametrize("hidden", [(0, None), (0, 0.6), (5, None), (1, 0.6), (7, 0.6)])
def test_a_hud_that_stays_hidden_or_unlikely_breaks_the_fight(hidden):
    with pytest.raises(hk.BrokenFight):
        judge([(5, 0.6)] * 2 + [hidden] * 12, masks=5)


def test_a_fight_in_which_nothing_happens_is_broken():
    assert judge([(9, None)] * 300 + [(8, None)] * 300)[1] is None
    with pytest.raises(hk.BrokenFight, match="a minute"):
        judge([(9, None)] * 400)


class Watched(hk.Arena):
    """An arena that records how its buttons are held, and can be tampered with."""

    def __init__(self, masks=9):
        super().__init__(0, masks)
        self.log, self.ignored, self.retouch = [], set(), lambda frame: frame

    def hold(self, buttons):
        super().hold(buttons - self.ignored)

    def wait(self, seconds, idle):
        self.log.append((self.scene, self.held))
        super().wait(seconds, idle)

    def grab(self):
        return self.retouch(super().grab())


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fight(game, *flags):
    return hk.BossFight(game, hk.parse_args(list(flags)))


def do(env, *acts, move=""):
    for act in acts:
        env.step((hk.MOVES.index(move), env.acts.index(act)))


def test_a_move_is_kept_an_act_is_tapped_and_a_long_jump_lasts():
    env = fight(arena := Watched())
    env.reset()
    arena.log.clear()
    do(env, "attack", "long-jump attack", "", "long-jump", "jump", move="left")
    assert all("left" in held for _, held in arena.log)
    assert [" ".join(sorted(held - {"left"})) for _, held in arena.log] == [
        *["attack", ""],
        *["attack jump", "jump", "jump", "jump", "jump", ""],
        *["jump", ""],
    ]


def test_every_act_of_the_full_set_works_in_the_arena():
    def after(act, boss_at=(0, 0), soul=3):
        env = fight(arena := Watched(), "--actions", "full")
        env.reset()
        duel, start = arena.duel, arena.duel.knight.x
        duel.soul, duel.boss.x, duel.boss.y = soul, start + boss_at[0], boss_at[1]
        do(env, act, "")
        return duel.BOSS_HEALTH - duel.health, duel.knight.x - start, duel.knight.y

    assert [after(act, (150, 0))[0] for act in ("", "attack", "up attack")] == [0, 1, 0]
    assert [after(act, (400, 0))[0] for act in ("attack", "cast", "down cast")] == [0, 2, 0]
    assert [after(act, (0, 200))[0] for act in ("attack", "up attack", "up cast")] == [0, 1, 2]
    assert after("down cast", (-200, 0))[0] == 2
    assert after("cast", (400, 0), soul=2)[0] == 0
    assert after("dash")[1] > 150
    assert after("long-jump")[2] > after("jump")[2] > 0


@pytest.mark.parametrize("player", [baselines.random_play, baselines.dodge])
def test_the_score_read_from_pixels_is_the_arenas_own(player):
    env, rng, duels = fight(arena := Watched(), "--practice"), np.random.default_rng(0), []

    def policy(obs):
        duels.append(arena.duel)
        move, act = player(arena.duel, rng)
        return hk.MOVES.index(move), env.acts.index(act)

    for _ in range(2):
        episode, duel = hk.play(env, policy), duels[-1]
        assert (episode.terminated, episode.won) == (True, duel.masks > 0)
        dealt = 1 - duel.health / duel.BOSS_HEALTH
        truth = 25 * dealt - 2 * (9 - duel.masks) + (1 if episode.won else -1)
        assert sum(episode.rewards) == pytest.approx(truth, abs=0.1)
    assert any(duel.health == 0 for duel in duels) == (player is baselines.dodge)
    assert not any("up" in held for scene, held in arena.log if scene == "menu")


def test_a_hit_is_credited_to_the_step_that_made_it():
    env, acts = fight(arena := Watched()), iter([0, 0, 1, 0, 0])

    def policy(obs):
        arena.duel.boss.x = arena.duel.knight.x + 170
        return 0, next(acts)

    assert np.sign(hk.play(env, policy, limit=5).rewards).tolist() == [0, 0, 1, 0, 0]


def test_a_fight_cut_short_is_not_terminated_and_the_next_starts_fresh():
    env = fight(arena := Watched())
    episode, first = hk.play(env, lambda obs: (1, 3), limit=4), arena.duel
    assert (len(episode.frames), episode.terminated, arena.held) == (5, False, set())
    env.reset()
    assert arena.duel is not first
    assert (arena.scene, arena.duel.masks) == ("fight", 9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ignored": {"up"}}, "180 s for the difficulty menu"),
        ({"ignored": {"jump"}}, "20 s for a white loading screen"),
        ({"total_masks": 8}, "9 full masks.*--calibrate"),
        ({"retouch": lambda frame: np.roll(frame, 4, axis=1)}, "9 full masks.*--calibrate"),
    ],
)
def test_a_wait_that_runs_out_says_what_for_and_saves_its_frame(change, message, tmp_path):
    env = fight(arena := Watched())
    vars(arena).update(change)
    env.folder = tmp_path
    with pytest.raises(hk.UsageError, match=message) as error:
        env.reset()
    assert "last_frame.png" in str(error.value)
    assert np.array_equal(Image.open(tmp_path / "last_frame.png"), env.frame)
    assert arena.held == set()


def test_a_wound_before_the_start_costs_one_try_not_the_night():
    env = fight(arena := Watched(masks=2), "--masks", "2")
    hk.play(env, lambda obs: (0, 0))
    while arena.scene != "hall":
        arena.wait(0.1, env.idle)
    arena.duel.masks = 1
    env.reset()
    assert arena.duel.masks == 2


def test_a_menu_that_opens_on_another_difficulty_is_moved_to_the_first():
    def retouch(frame):
        ups = sum(scene == "menu" and "up" in held for scene, held in arena.log)
        if arena.scene == "menu" and ups < 2:
            frame[90:150, 325:] = np.roll(frame[90:150, 325:], 22 * (2 - ups), axis=0)
        return frame

    env = fight(arena := Watched())
    arena.retouch = retouch
    env.reset()
    assert [held for scene, held in arena.log if scene == "menu" and held] == [
        {"up"},
        {"up"},
        {"jump"},
    ]


@pytest.mark.parametrize("masks", [10, 11])
def test_more_masks_than_the_flag_says_stop_the_run(masks):
    with pytest.raises(hk.UsageError, match=f"the knight has {masks} masks: give --masks {masks}"):
        fight(Watched(masks)).reset()


def test_an_evaluation_counts_the_fights_that_it_dropped():
    env, steps = fight(Watched(masks=1), "--practice", "--masks", "1"), iter(range(10**6))

    def policy(obs):
        if next(steps) in (2, 4):
            raise hk.BrokenFight
        return 2, 0

    results = hk.evaluate(env, policy, fights=3)
    assert (results["eval_episodes"], results["dropped_fights"], env.fights) == (3, 2, 5)


def test_a_dark_arena_is_not_taken_for_the_menu():
    class Dark(hk.Arena):
        def paint_fight(self, frame):
            frame //= 3
            super().paint_fight(frame)

    for seed in range(4):
        env = fight(arena := Dark(seed, 3), "--masks", "3")
        hk.play(env, lambda obs: (2, 0), limit=8)
        env.reset()
        assert arena.scene == "fight"


def test_fights_that_never_end_properly_stop_the_run():
    env = fight(Watched(masks=1), "--practice", "--masks", "1")
    with pytest.raises(hk.UsageError, match="5 fights in a row"):
        for _ in range(6):
            hk.play(env, lambda obs: (0, 0), limit=1)


def test_a_missing_boss_bar_names_the_mod(tmp_path):
    env = fight(arena := Watched(masks=1), "--masks", "1")
    env.folder = tmp_path
    arena.retouch = lambda frame: frame * (np.arange(216) < 200)[:, None, None]
    with pytest.raises(hk.UsageError, match="EnemyHPBar"):
        hk.evaluate(env, lambda obs: (2, 1), fights=6)


@pytest.mark.parametrize("keys", ["jump=Z", "jump=", "leap=z", "jump", "jump=x", "jump=f13"])
def test_a_bad_binding_is_refused(keys):
    with pytest.raises(hk.UsageError, match="--keys"):
        hk.parse_args(["--keys", keys])


def test_keys_can_be_rebound_and_swapped():
    changed = {"jump": "x", "attack": "z", "up": "w"}
    assert hk.bind_keys(["jump=x", "attack=z", "up=w"]) == hk.KEYS | changed


@pytest.mark.skipif(sys.platform != "linux", reason="needs python-xlib")
@pytest.mark.parametrize(
    ("platform", "variables", "message"),
    [
        ("darwin", {}, "Windows or Linux only: try --practice"),
        ("linux", {"WAYLAND_DISPLAY": "wayland-0"}, "log in to an X11"),
        ("linux", {}, "no X11 display"),
    ],
)
def test_a_desktop_that_cannot_work_says_why(platform, variables, message, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "XDG_SESSION_TYPE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(hk.UsageError, match=message):
        hk.Window("Hollow Knight", hk.KEYS)


@pytest.mark.slow
def test_the_arena_is_as_hard_as_the_docs_say():
    assert baselines.score(baselines.random_play, 30)["win_rate"] < 0.05
    assert baselines.score(baselines.walk_and_slash, 30)["win_rate"] < 0.25
    assert baselines.score(baselines.stop_in_reach, 30)["win_rate"] < 0.25
