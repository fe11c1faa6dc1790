"""Ordinary edits and uses that every trainer must take. Each script's folder has its networks'."""

import csv
import importlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from release_surface import parser_of
from trainers import TRAINERS, budget, edited, read_json

pytestmark = pytest.mark.parametrize("script", TRAINERS)


def test_a_new_metric_gets_a_column_of_its_own(script, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    extra = 'return {"mine": torch.tensor([6.0, 8.0]), "td_loss":'
    module, run = edited(script, tmp_path, {'return {"td_loss":': extra}), tmp_path / "run"
    # Where it can, the first row comes before the first update, and so lacks the metric.
    late = {"dqn_btc": 0, "dqn_cartpole": 600, "maddpg_mpe": 150, "dqn_hollow_knight": 300}[script]
    flags = ["--learning-starts", str(late)] if late else []
    module.main(["--smoke", "--tensorboard", "--run-dir", str(run), *flags])
    (events,) = run.glob("events.*")
    assert EventAccumulator(str(events)).Reload().Scalars("charts/mine")[-1].value == 7

    module.main(["--resume", str(run), *budget(run, 2)])
    header, *rows = csv.reader((run / "metrics.csv").read_text().splitlines())
    assert {len(row) for row in rows} == {len(header)}
    assert header[-3:] == ["SPS", "train_seconds", "cpu_seconds"]
    mine = [row[header.index("mine")] for row in rows]
    assert (mine[0], mine[-1]) == ("" if late else "7.0", "7.0")


def test_a_numpy_number_in_the_state_is_saved_and_restored(script, tmp_path):
    new = "state = Namespace(mine=np.float64(7), "
    module, run = edited(script, tmp_path, {"state = Namespace(": new}), tmp_path / "run"
    module.main(["--smoke", "--run-dir", str(run)])
    assert module.load_file(run / "checkpoint.pt")["state"]["mine"] == 7


def test_every_count_may_be_typed_with_an_exponent(script):
    def takes(action, text):
        try:
            return action.type(text)
        except Exception:
            return None

    actions = parser_of(importlib.import_module(script))._actions
    counts = [action for action in actions if type(takes(action, "10")) is int]
    assert len(counts) > 5
    for action in counts:
        assert type(takes(action, "1e1")) is int and takes(action, "1e1") == 10, action.dest
        assert takes(action, "1.05e1") is None, action.dest


def test_main_in_a_thread_and_again_leaves_no_handler(script, tmp_path):
    main = importlib.import_module(script).main
    handlers = {stop: signal.getsignal(stop) for stop in signal.valid_signals()}
    with ThreadPoolExecutor() as pool:
        pool.submit(main, ["--smoke", "--run-dir", str(tmp_path)]).result()
    steps = read_json(tmp_path / "results.json")["steps"]
    main(["--resume", str(tmp_path), *budget(tmp_path, 2)])
    assert read_json(tmp_path / "results.json")["steps"] > steps
    assert {stop: signal.getsignal(stop) for stop in handlers} == handlers
