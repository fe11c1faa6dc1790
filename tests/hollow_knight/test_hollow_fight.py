"""The referee, the controls, the restart and the recorder, all without a window."""

import itertools

import numpy as np
import pytest
from PIL import Image

import dqn_hollow_knight as hk
from rigs.boss_player import Player

WHITE, BLANK, HALL = "white", (0, None), (9, None)


def judge(readings, masks=9, boss=1.0):
    referee = hk.Referee(masks)
    referee.boss = boss
    return [round(referee.judge(hk.Hud(*reading)), 6) for reading in readings]


def test_hits_and_wounds_pay_once_when_a_second_reading_agrees():
    readings = [(9, None), (9, 0.9), (9, 0.9), (8, 0.9), (8, 0.9), (8, 0.9), (6, 0.8), (6, 0.8)]
    assert judge(readings) == [0, 0, 2.5, 0, -2, 0, 0, -1.5]


@pytest.mark.parametrize("glitch", [(1, 0.01), (9, 1.0), (2, None)])
@pytest.mark.parametrize("steady", [(7, 0.6), (2, 0.1), (1, 0.1)])
def test_one_wrong_frame_changes_nothing(glitch, steady):
    assert judge([steady] * 3 + [glitch] + [steady] * 5, *steady) == [0] * 9


def test_covered_masks_specks_and_healing_cost_what_they_should():
    assert judge([(n, None) for n in (9, 1, 1, 9, 8, 8)]) == [0, 0, 0, 0, 0, -2]
    assert judge([(n, None) for n in (8, 8, 9, 9, 9, 8, 8)]) == [0, -2, 0, 0, 0, 0, -2]
    assert judge([(9, 0.01)] * 5 + [(9, None)] * 5) == [0] * 10


def test_a_fall_of_more_than_any_blow_is_believed_once_it_lasts():
    assert judge([(n, None) for n in (9, 4, 4, 4, 3, 3)]) == [0, 0, 0, -10, 0, -2]


class Watched(hk.Arena):
    """An arena that logs its buttons, and can show a list of HUDs in place of its own."""

    def __init__(self, masks=9, seed=0):
        super().__init__(seed, masks)
        self.log, self.ignored, self.huds = [], set(), []

    def wait(self, seconds):
        self.held = self.held - self.ignored
        if seconds:
            self.log.append((self.scene, self.held))
            self.huds = self.huds[1:] or self.huds
        super().wait(seconds)

    def grab(self):
        if not self.huds:
            return super().grab()
        if self.huds[0] == WHITE:
            return hk.scenery("loading", 9, 9)
        masks, share = self.huds[0]
        frame = np.array(Image.fromarray(hk.scenery("fight", masks, 9)).resize((640, 360)))
        filled = int(320 * (share or 0))
        frame[343:352, 160 : 160 + filled] = hk.STOCK_RED[: 2 * filled : 2]
        return frame


@pytest.fixture
def fight(tmp_path):
    def make(game, *flags, kind=hk.BossFight):
        return kind(game, hk.parse_args(["--run-dir", str(tmp_path), *flags]))

    return make


WORN_DOWN = [(9, 0.6), (7, 0.3), (5, 0.1), (3, 0.05), (2, 0.02)]
UNHURT = [(9, 0.6), (9, 0.3), (9, 0.02), HALL, WHITE, HALL, HALL]
ENDINGS = {
    "a kill": ([(2, None), WHITE], True, 26 - 14),
    "a kill, and its flash": ([(1, None), BLANK, (1, None), WHITE], True, 26 - 16),
    "a bar too short to read": ([(2, 0.002)] * 5 + [(1, 0.002), BLANK, WHITE], False, 24.5 - 19),
    "a second phase": ([(2, None)] * 5 + [(2, 0.8), BLANK, WHITE], False, 29.5 - 19),
    "both phases": ([(2, None), (2, 0.8), (2, 0.4), (2, 0.1), (2, None), WHITE], True, 50.5 - 14),
    "a flash between phases": ([(2, None), WHITE, (2, None), (2, None), BLANK, WHITE], False, 5.5),
    "unhurt, a flash": ([*UNHURT, (9, 0.8), (7, 0.8), (2, 0.8), BLANK, WHITE], False, 29.5 - 19),
    "the pause menu": ([BLANK] * 9 + [(2, 0.02), (2, None), WHITE], True, 26 - 14),
    "a death without white": ([BLANK], False, 24.5 - 19),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_fight_ends_only_with_its_scene_and_is_won_only_with_masks_left(ending, fight):
    stages, won, reward = ENDINGS[ending]
    stages = [*WORN_DOWN * ("unhurt" not in ending), *stages, HALL]
    env = fight(arena := Watched())

    def policy(obs):
        arena.huds = arena.huds or [hud for hud in stages for _ in range(8)]
        return 0, 1

    played = hk.play(env, policy)
    assert (played.terminated, played.won, arena.huds[0]) == (True, won, HALL)
    assert played.rewards.sum() == pytest.approx(reward, abs=0.2)
    if ending == "the pause menu":  # nothing is pressed in it
        assert max(map(len, "".join("x" if held else "." for _, held in arena.log).split("x"))) > 70


def test_a_flawless_win_is_confirmed_by_opening_the_menu(fight):
    env = fight(arena := Watched())

    def policy(obs):
        arena.duel.script = itertools.repeat(None)  # the boss stands still
        arena.duel.health = max(arena.duel.health - 4, 0)
        return 0, 0

    played = hk.play(env, policy)
    assert (played.won, played.rewards.sum(), arena.scene) == (True, pytest.approx(26), "menu")


def test_a_shorter_step_still_lets_go_between_two_attacks(fight, monkeypatch):
    monkeypatch.setattr(hk, "STEP_SECONDS", 0.1)
    env, down = fight(arena := hk.Arena(0, 9)), []
    arena.script = iter(lambda: down.append("attack" in arena.tapped), "never")
    for _ in range(30):
        env.press((0, 1))
    assert (sum(down), len(down)) == (30, 30 * len(hk.ticks(0.1)))


@pytest.mark.parametrize("key", [{}, {"focus": "A"}])
def test_a_button_with_no_key_is_refused_in_practice_too(key, monkeypatch):
    monkeypatch.setitem(hk.ACTS, "basic", [*hk.BASIC_ACTS, "jump focus"])
    monkeypatch.setattr(hk, "KEYS", hk.KEYS | key)
    with pytest.raises(hk.UsageError, match="'focus' needs a key in KEYS"):
        hk.make_env(hk.parse_args(["--practice"]))


def test_a_move_is_kept_an_act_is_tapped_and_a_long_jump_lasts(fight):
    env = fight(arena := Watched())
    for act in ("attack", "long-jump attack", "", "long-jump", "jump"):
        env.press((1, hk.ACTS["basic"].index(act)))
    assert all("left" in held for _, held in arena.log)
    seen = ",".join(" ".join(sorted(held - {"left"})) for _, held in arena.log)
    assert seen == "attack,,attack jump,jump,jump,jump,jump,,jump,"


@pytest.mark.parametrize("seed", [1, 2])
def test_a_recording_has_the_arenas_own_score(seed, fight, tmp_path):
    arena = hk.Arena(seed, 9, Player(seed))
    duel, recorder = arena.duel, fight(arena, "--practice", kind=hk.Recorder)
    recorder.record()
    stored = hk.load_fight(*tmp_path.glob("*.npz"), recorder.args)
    truth = 25 * (1 - duel.health / 42) - 2 * (9 - duel.masks) + (1 if duel.masks else -1)
    assert (stored.recorded, stored.terminated, stored.won) == (True, True, duel.masks > 0)
    assert stored.rewards.sum() == pytest.approx(truth, abs=0.7)  # a dying blow is seen once


def test_every_action_of_the_agent_is_recorded_as_itself(fight):
    actions, keys = list(np.ndindex(3, 12)), []
    env = fight(hk.Arena(0, 9), "--actions", "full")
    env.game.wait = lambda s: keys.extend(env.game.held for _ in hk.ticks(s))
    for action in actions:
        env.press(action), env.press((0, 0)), env.press((0, 0))
    recorder = fight(hk.Arena(0, 9), kind=hk.Recorder)
    recorder.down, recorder.used, recorder.steps = set(), set(), []
    recorder.game.pressed = iter(keys).__next__
    for _ in range(3 * len(actions)):
        recorder.press(())
    learnt = [tuple(hk.nearest(step, x) for x in env.controls) for step in recorder.steps[::3]]
    assert learnt == actions


@pytest.mark.parametrize(
    ("buttons", "act"),
    [
        ("attack down", "down attack"),
        ("attack down long-jump", "down attack"),
        ("attack left long-jump up", "up attack"),
        ("dash long-jump right", "dash"),
        ("cast down jump", "down cast"),
        ("attack long-jump", "long-jump attack"),
    ],
)
def test_what_is_done_in_a_jump_is_learnt_as_itself(buttons, act, tmp_path):
    frames = np.zeros((2, 3, 43, 76), np.uint8)
    flags = {"terminated": True, "won": False, "recorded": False, "task": "hollow-knight"}
    np.savez(tmp_path / "a.npz", frames=frames, buttons=[buttons], rewards=[0.0], **flags)
    replay = hk.ReplayBuffer(args := hk.parse_args([]), [hk.MOVES, hk.ACTS["full"]])
    replay.add(hk.load_fight(tmp_path / "a.npz", args))
    assert hk.ACTS["full"][replay.steps[0].actions[0, 1]] == act


@pytest.mark.parametrize(
    ("difficulty", "wounds"), [("attuned", [1] * 4), ("ascended", [2, 2]), ("radiant", [4])]
)
def test_the_difficulty_is_picked_in_the_menu(difficulty, wounds, fight):
    arena = hk.Arena(0, 4)
    arena.duel.line = 1  # as if the game had kept the last choice
    played = hk.play(fight(arena, "--difficulty", difficulty), lambda obs: (0, 0))
    costs = played.rewards[played.rewards != 0].tolist()
    assert costs == [-2 * masks for masks in wounds[:-1]] + [-2 * wounds[-1] - 1]


def test_a_hit_is_credited_to_its_step_and_a_cut_fight_is_not_terminated(fight):
    env, acts = fight(arena := Watched()), iter([0, 0, 1, 0, 0])

    def policy(obs):
        arena.duel.script = itertools.repeat(None)  # the boss stands still
        arena.duel.boss.x = arena.duel.knight.x + 170
        return 0, next(acts)

    cut, first = hk.play(env, policy, limit=5), arena.duel
    assert np.sign(cut.rewards).tolist() == [0, 0, 1, 0, 0]
    assert (len(cut.frames), cut.terminated, arena.held) == (6, False, set())
    first.masks = 0
    env.reset()
    assert arena.duel is not first and arena.scene == "fight"
    assert not any("up" in held for scene, held in arena.log if scene == "menu")


@pytest.mark.parametrize(("ignored", "message"), [("jump", "jump key"), ("down", "radiant")])
def test_a_wrong_set_up_stops_at_once_and_leaves_its_frame(ignored, message, fight):
    env = fight(arena := Watched(), "--difficulty", "radiant")
    arena.ignored = {ignored}
    with pytest.raises(hk.UsageError, match=f"{message}.*last_frame.png"):
        hk.play(env, lambda obs: (0, 0))
    assert np.array_equal(Image.open(env.args.folder / "last_frame.png"), env.frame)


def test_pauses_never_end_a_run_and_each_is_counted_and_told(fight, monkeypatch, capsys):
    monkeypatch.setattr(hk, "RETRY_SECONDS", 0)
    env, steps = fight(Watched(masks=1), "--practice"), itertools.count()

    def policy(obs):
        if next(steps) < 6:
            raise hk.Paused("click on it")
        return 2, 0

    assert hk.evaluate(env, policy, 1)["dropped_fights"] == 6
    assert capsys.readouterr().out.count("No fight: click on it.") == 6


@pytest.mark.parametrize("keys", ["jump=Z", "jump=", "leap=q", "jump", "jump=x", "jump=f13"])
def test_a_bad_binding_is_refused_and_a_swap_is_not(keys):
    with pytest.raises(hk.UsageError, match="--keys"):
        hk.parse_args(["--keys", keys])
    assert hk.bind_keys(["jump=x", "attack=z"]) == hk.KEYS | {"jump": "x", "attack": "z"}


def test_the_practice_window_shows_the_arena_and_knows_every_key(monkeypatch):
    import pygame

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(hk, "KEYS", {key: key for key in hk.KEYSYMS})
    arena = hk.Arena(0, 9, hk.open_viewer(hk.parse_args(["--record", "."])))
    arena.wait(0.06)
    picture = pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1)
    pygame.quit()
    assert np.array_equal(picture[1::3, 1::3], arena.grab())
