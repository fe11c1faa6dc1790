"""Whole fights in a scripted game, which has the real game's waits and ignores its keys."""

from bisect import bisect
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pytest

import dqn_hollow_knight as hk


class Shot(NamedTuple):
    seconds: float
    masks: int | None = 9  # None hides them; 0 leaves them empty
    bar: float | None = None
    scene: str = "fight"
    keys: frozenset = frozenset()  # that a person holds
    pop_up: bool = False
    slots: int = 9


@cache
def picture(shot):
    frame = hk.scenery(shot.scene, shot.masks or 0, shot.slots * (shot.masks is not None)).copy()
    if shot.bar:
        bar, filled = frame[206:212, 96:288], round(192 * shot.bar)
        bar //= 2
        bar[:, :filled] = hk.STOCK_RED[np.arange(filled) * 10 // 3]
    if shot.pop_up:
        frame[188:, 260:] = 220
    return frame


class Over(Exception):
    pass


class Film:
    def __init__(self, shots):
        self.shots, self.ends = shots, list(accumulate(shot.seconds for shot in shots))
        self.time, self.pressed_at = 0.0, []

    def shot(self):
        if self.time >= self.ends[-1]:
            raise Over
        return self.shots[bisect(self.ends, self.time)]

    def grab(self):
        return picture(self.shot()._replace(seconds=0, keys=None))

    def hold(self, buttons):
        if "right" in buttons:
            self.pressed_at.append(self.time)

    def pressed(self):
        return set(self.shot().keys)

    def wait(self, seconds):
        self.time += seconds


WHITE = Shot(1.5, scene="loading")
ENTER = [Shot(0.8, scene="menu"), WHITE]
BEGINS = 2.3  # seconds
HALL = Shot(2, scene="hall")
LONG_HALL = Shot(13, scene="hall")
ATTACK = frozenset({"attack"})


def beat(wounds=0, keys=ATTACK, **rest):
    """Five hits, a second apart, and the game's wait. The last hit comes 4 s after the first."""
    shots = [Shot(1, 9 - min(2 * n, wounds), 1 - n / 5, keys=keys, **rest) for n in range(1, 5)]
    return [*shots, Shot(5, 9 - wounds, **rest)]


def die(masks, bar):
    return [Shot(0.4, left, bar) for left in range(masks, 0, -1)] + [Shot(1, 0, bar), WHITE, HALL]


@pytest.fixture
def env(tmp_path):
    def make(shots, *flags, kind=hk.BossFight):
        return kind(Film(shots), hk.parse_args(["--run-dir", str(tmp_path), *flags]))

    return make


def charge(obs):
    return 2, 1


OPENINGS = {
    "a blow at once": ([Shot(1), Shot(2, 8), *beat(1)], 24),
    "a title over the masks": ([Shot(5, None), Shot(1), *beat(1)], 24),
    "masks that come one by one": ([*(Shot(0.1, n) for n in range(9)), Shot(1), *beat(1)], 24),
    "more than --masks": ([Shot(1, 11, slots=11), Shot(1, 10, slots=11), *beat(1)], 20),
}


@pytest.mark.parametrize("opening", OPENINGS)
def test_a_fight_is_played_from_its_first_moment(opening, env):
    shots, reward = OPENINGS[opening]
    full = max(shot.slots for shot in shots)
    game = env([*ENTER, *shots, WHITE, HALL._replace(masks=full, slots=full)])
    fight = hk.play(game, charge)
    assert BEGINS <= game.game.pressed_at[0] < BEGINS + 0.1
    assert np.diff(game.game.pressed_at).max() < hk.STEP_SECONDS
    assert (fight.won, fight.rewards.sum()) == (True, pytest.approx(reward))


def covered(shots):
    return [shot._replace(pop_up=True) for shot in shots]


WINS = {
    "a plain one": beat(8),
    "on two masks that are hidden first": [*beat(7)[:-1], Shot(2, 2), Shot(3, None)],
    "under a pop-up": beat(1)[:2] + covered(beat(1)[2:]),
}


@pytest.mark.parametrize("win", WINS)
def test_a_win_counts_and_is_paid_for_the_last_blow(win, env):
    fight = hk.play(env([*ENTER, Shot(3), *WINS[win], WHITE, HALL]), charge)
    masks = min(shot.masks or 9 for shot in WINS[win])
    assert (fight.won, fight.rewards.sum()) == (True, pytest.approx(26 - 2 * (9 - masks)))
    assert len(fight.frames) - 1 == len(fight.buttons) == len(fight.rewards)
    slack = 1.1 if "pop-up" in win else hk.STEP_SECONDS  # there, the blow cannot be seen
    assert len(fight.rewards) * hk.STEP_SECONDS == pytest.approx(3 + 4, abs=slack)
    assert fight.rewards[-1] > 5


LOSSES = {
    "a heavy blow": ([Shot(1, 9, 0.75), *die(6, 0.75)], 6.25 - 19),
    "with a bar too short to read": ([*beat(7)[:-1], Shot(3, 2), *die(1, None)], 20 - 19),
    "after five masks went at once": (
        [Shot(1, 9, 0.6), Shot(1, 9, 0.2), Shot(0.6, 4), *die(3, None)],
        20 - 19,
    ),
    "after a long calm between phases": (
        [*beat()[:-1], Shot(1), WHITE, Shot(14), Shot(2, 7), Shot(1, 4), *die(2, None)],
        20 - 19,
    ),
    "with the masks hidden": ([*beat(7)[:-1], Shot(1, None, 0.2), WHITE, HALL], 20 - 19),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_death_costs_every_mask(loss, env):
    shots, reward = LOSSES[loss]
    fight = hk.play(env([*ENTER, Shot(3), *shots]), charge)
    assert (fight.terminated, fight.won) == (True, False)
    assert fight.rewards.sum() == pytest.approx(reward, abs=0.1)


def test_a_blow_that_kills_between_phases_is_no_win(env, monkeypatch):
    monkeypatch.setattr(hk, "WORST_BLOW", 9)  # as on Radiant
    shots = [*ENTER, Shot(1), *beat()[:-1], Shot(1), WHITE, Shot(2), Shot(2, 0), WHITE, HALL]
    assert not hk.play(env([*shots, *ENTER]), charge).won


def test_a_full_bar_that_is_lost_just_before_the_hall_is_no_win(env):
    shots = [*ENTER, Shot(1), Shot(1, 8, 0.8), Shot(1, 8), WHITE, HALL]
    assert not hk.play(env(shots), charge).won


def test_a_flash_before_the_first_hit_holds_the_agent_up_no_longer_than_it_lasts(env):
    game = env([*ENTER, Shot(1), Shot(0.3, scene="loading"), Shot(10)])
    assert not hk.play(game, charge, limit=12).terminated
    assert np.diff(game.game.pressed_at).max() < 0.3 + hk.STEP_SECONDS


def test_masks_that_fade_as_the_menu_opens_do_not_undo_a_flawless_win(env):
    menu = [Shot(0.2, 5, scene="hall"), Shot(1, None, scene="menu")]
    fight = hk.play(env([*ENTER, Shot(1), *beat(), WHITE, HALL, *menu]), charge)
    assert (fight.won, fight.rewards.sum()) == (True, pytest.approx(26))


def test_a_stalemate_is_a_loss(env):
    stalemate = [*ENTER, Shot(3), Shot(62, 9, 0.9), *die(1, 0.9)]
    win = [*ENTER, Shot(3), *beat(1), WHITE, HALL]
    scores = hk.evaluate(env(stalemate + win + win), charge, 2)
    assert (scores["win_rate"], scores["dropped_fights"]) == (0.5, 0)


def test_fights_with_no_hit_go_on_and_only_a_win_with_no_bar_blames_the_mod(env, capsys):
    no_bar = [*ENTER, Shot(0.7, 2), Shot(4, 1), WHITE, hall := Shot(0.5, 2, scene="hall")]
    death = [*die(2, None)[:-1], hall]
    game = env([*ENTER, Shot(2.5, 2), *death] * 6 + no_bar * 5, "--masks", "2")
    assert hk.evaluate(game, charge, 6)["win_rate"] == 0
    assert "EnemyHPBar" not in capsys.readouterr().out
    with pytest.raises(hk.UsageError, match="EnemyHPBar"):
        hk.evaluate(game, charge, 1)


def test_masks_that_are_never_read_end_the_run(env):
    with pytest.raises(hk.UsageError, match=r"no masks.*--calibrate"):
        hk.play(env([*ENTER, Shot(70, None)]), charge)


def recorded(recorder):
    with pytest.raises(Over):
        while True:
            recorder.record()
    return [np.load(path) for path in sorted(recorder.args.folder.glob("*.npz"))]


@pytest.mark.parametrize("rest", [2, 6])
def test_each_flawless_win_is_recorded(rest, env):
    fight = [*ENTER, Shot(3), *beat(), WHITE, Shot(rest, scene="hall")]
    stored = recorded(env([*fight * 3, LONG_HALL], kind=hk.Recorder))
    assert [(x["won"], round(x["rewards"].sum())) for x in stored] == [(True, 26)] * 3
    assert all(len(x["buttons"]) == len(x["rewards"]) < 45 for x in stored)


@pytest.mark.parametrize("bar", [0.9, 0.3])
def test_a_long_calm_between_phases_is_not_left_stored_as_a_win(bar, env):
    first_phase = [*ENTER, Shot(3), *beat(), WHITE, Shot(20)]
    win = [*ENTER, Shot(3), *beat(1), WHITE, HALL]
    stored = recorded(env([*first_phase, *die(9, bar), *win], kind=hk.Recorder))
    endings = [(x["terminated"], x["won"], round(x["rewards"].sum())) for x in stored]
    assert endings == [(False, False, 25), (True, True, 24)]
    assert all(x["recorded"] for x in stored)


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ("attack jump unbound-key", "--keys left=KEY right=KEY"),
        ("attack left right unbound-key", "--keys jump=KEY"),
        ("", "--keys attack=KEY"),
        ("attack jump left right unbound-key", "Stored a win"),
    ],
)
def test_a_recording_that_missed_the_players_keys_is_not_stored(keys, advice, env, capsys):
    shots = [*ENTER, Shot(3), *beat(1, frozenset(keys.split())), WHITE, HALL]
    stored = recorded(env(shots, kind=hk.Recorder))
    assert len(stored) == ("Stored" in advice) and advice in capsys.readouterr().out
    assert not any("unbound" in buttons for fight in stored for buttons in fight["buttons"])
