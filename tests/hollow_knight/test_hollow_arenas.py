"""The hard arena, its small fighters and its teacher."""

import numpy as np
import pytest
from trainers import read_json

import dqn_hollow_knight as hk
from benchmarks.hollow_knight import hard_arena, taught


def test_the_small_boss_is_hornets_size_and_fights_the_same_duel():
    sizes, duels = [], []
    for name in "hard", "small":
        arena = taught.with_player(name, 0, 0)
        arena.wait(12)
        duels.append((arena.duel.health, arena.duel.masks, arena.duel.boss.x))
        arena = hard_arena.ARENAS[name]([0], 9)
        arena.scene, arena.motes, arena.drifts = "fight", arena.motes[:0], arena.drifts[:0]
        with_boss = arena.grab()
        arena.duel.health = 0
        rows, columns, _ = np.nonzero(with_boss != arena.grab())
        sizes.append([round((np.ptp(x) + 1) * hk.WIDTH / 384) for x in (columns, rows)])
    assert sizes == [[7, 7], [3, 5]]
    assert duels[0] == duels[1] and duels[0][0] < hk.BOSS_HEALTH


def test_the_teacher_allows_for_the_lag():
    assert 0.2 < taught.players_win_rate(taught.with_player("hard", 1, 1), 12) < 0.8


@pytest.mark.parametrize(("flags", "task"), [([], "hard"), (["--small"], "small")])
def test_the_command_trains_in_its_arena(flags, task, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hk.Run, "draw_curves", lambda *_: None)
    short = "--smoke --masks 1 --eval-episodes 1 --learning-starts 4 --total-timesteps 12"
    hard_arena.main([*flags, *short.split(), "--run-dir", str(tmp_path)])
    assert read_json(tmp_path / "results.json")["updates"] == 2
    fight = np.load(next(tmp_path.glob("fights/*")))
    red, _, blue = fight["frames"][0, :, 10:].mean(axis=(1, 2))
    assert fight["task"] == task and red > blue  # the practice arena is blue
    with pytest.raises(SystemExit, match="2"):
        hk.main(["--resume", str(tmp_path)])
    assert f"a fight of {task!r}" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        hk.main(["--evaluate", str(tmp_path)])
    assert f"a run of {task!r}, not 'practice'" in capsys.readouterr().err
    monkeypatch.setattr(hk, "evaluate", lambda env, *_: {type(env.game).__name__: 1})
    hard_arena.main([*flags, "--evaluate", str(tmp_path)])
    assert hard_arena.ARENAS[task].__name__ in capsys.readouterr().out
