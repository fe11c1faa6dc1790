import itertools
import os
import signal
import time

import numpy as np
import pandas as pd
import pytest
import torch
from btc_runs import CANDLES, outputs, refusal, run, train
from trainers import ROOT, edited, read_json, stored_run, weights, with_recipe

import dqn_btc
from rigs.btc_markets import planted, walk


def make_agent(*flags):
    market = dqn_btc.Market(CANDLES, "", 0.001, 0.0005, "--short" in flags)
    return dqn_btc.Agent(dqn_btc.parse_args(["--seed=1", *flags]), market, 320), market


def test_replay_holds_whole_episodes_of_training_bars_and_what_they_earned():
    agent, market = make_agent("--short")
    rows, returns = dqn_btc.explore(agent, market, 20, np.random.default_rng(0))
    t, held, action = rows.reshape(20, 200, 4).numpy().transpose(2, 0, 1)[:3].astype(int)
    after = dqn_btc.NEXT_POSITION[held, action]
    assert (np.diff(t) == 1).all() and t.max() + 1 < 320 and (held[:, 1:] == after[:, :-1]).all()
    assert 1000 * np.exp(returns[0]) == pytest.approx(market.equity(t[0, 0] + 1, after[0])[-1])


def test_double_target_by_hand():
    batch = dqn_btc.Batch(None, None, None, torch.tensor([1.0]), None, None)
    online, target = torch.tensor([[[0.0, 5, 1]]]), torch.tensor([[[9.0, 2, 7]]])
    assert dqn_btc.td_target(batch, lambda *_: online, lambda *_: target, 0.5).item() == 2


def test_no_tensor_stays_behind_on_the_cpu():
    agent, market = make_agent()
    agent = dqn_btc.Agent(
        dqn_btc.Namespace(**vars(dqn_btc.parse_args([])) | {"device": "meta"}), market, 320
    )
    agent.replay = torch.zeros(1, 4)
    batch = dqn_btc.sample(agent, market.inputs, 8, np.random.default_rng(0))
    assert dqn_btc.td_target(batch, agent.online, agent.target, 0.9).is_meta


def test_later_bars_change_no_earlier_position_and_the_best_checkpoint_trades(tmp_path):
    later = walk(800, seed=9, echo=-0.5)[517:]
    changed = pd.concat([CANDLES[:517], later * CANDLES.open.iloc[517] / later.open.iloc[0]])
    flags = ["--epochs", "20", "--learning-rate", "0.02"]
    before, after = (
        train(tmp_path / x, c, *flags)[0].position for x, c in [("a", CANDLES), ("b", changed)]
    )
    assert before[:118].equals(after[:118]) and not before.equals(after)
    agent, market = make_agent("--ensemble", "2")
    agent.load_state_dict(torch.load(tmp_path / "a/checkpoint.pt")["parts"]["agent0"])
    earned = market.equity(320, dqn_btc.trade(agent.best, market, 320, 400))[-1]
    log = pd.read_csv(tmp_path / "a/metrics.csv").query("fold == 1")
    assert np.log(earned / 1000) == pytest.approx(log.validation_return.max())
    assert before[:200].tolist() == dqn_btc.trade(agent.best, market, 400, 600).tolist()


def test_a_stopped_run_has_no_model_and_ends_as_an_unbroken_one(tmp_path, monkeypatch, capsys):
    whole, explore, calls = train(tmp_path / "whole")[0], dqn_btc.explore, iter(range(-16, 99))

    def explore_or_stop(*args):
        if next(calls) == 0:
            signal.raise_signal(signal.SIGINT)
        return explore(*args)

    monkeypatch.setattr(dqn_btc, "explore", explore_or_stop)
    with pytest.raises(SystemExit):
        train(tmp_path / "broken")
    (tmp_path / "broken.csv").unlink()  # the checkpoint has the candles
    assert "not finished" in refusal(capsys, "--predict", tmp_path / "broken")
    run("--resume", tmp_path / "broken")
    assert outputs(tmp_path / "broken")[0].equals(whole)
    calls = iter([1, 0])
    with pytest.raises(SystemExit):
        run("--resume", tmp_path / "broken", "--epochs", "20")
    assert dqn_btc.load_model(tmp_path / "broken")[1]["until"].startswith("2017-03-10")


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_stop_in_the_middle_of_an_update_changes_no_result(tmp_path, monkeypatch, is_slow):
    whole, update, calls = train(tmp_path / "whole"), dqn_btc.update, itertools.count()

    def interrupted(*args):
        losses = update(*args)
        if next(calls) == 24:
            signal.raise_signal(signal.SIGINT)
            time.sleep(600 * is_slow)
        return losses

    monkeypatch.setattr(dqn_btc, "update", interrupted)
    with pytest.raises(SystemExit, match="130"):
        train(tmp_path / "broken")
    saved = dqn_btc.load_file(tmp_path / "broken/checkpoint.pt")
    assert is_slow or saved["state"]["updates"] == 26
    run("--resume", tmp_path / "broken")
    assert outputs(tmp_path / "broken")[0].equals(whole[0])
    assert weights(tmp_path / "broken/checkpoint.pt").equal(
        weights(tmp_path / "whole/checkpoint.pt")
    )


def test_evaluate_predict_and_load_policy_agree_past_the_runs_end(tmp_path, capsys):
    _, results = train(folder := tmp_path / "run", CANDLES, "--end", "2016", "--learning-rate=0.02")
    assert "731 bars of 1 days, 2015-01-01 to 2016-12-31, longest gap 0" in capsys.readouterr().out
    run("--evaluate", folder)
    backtest, _ = outputs(folder / "evaluation")
    assert pd.to_datetime(backtest.time).tolist() == CANDLES.index[731:].tolist()
    policy, held = dqn_btc.load_policy(folder), [0]
    for row in dqn_btc.make_features(CANDLES)[730:].to_numpy():
        held.append(dqn_btc.NEXT_POSITION[held[-1], policy([*row, held[-1]])])
    assert held[1:-1] == backtest.position.tolist() and outputs(folder)[1] == results
    with pytest.raises(dqn_btc.UsageError, match="position of"):
        policy([*row, -1])
    capsys.readouterr()
    run("--predict", folder)
    said = capsys.readouterr().out
    assert ("buy" in said) == (policy([*row, 0]) == dqn_btc.BUY)
    assert "after that of 2017-03-10 00:00 UTC, which has PASSED" in said

    today = pd.Timestamp.now("UTC").floor("s") - pd.Timedelta(hours=1)
    fresh = CANDLES.set_axis(pd.date_range(end=today, periods=800, name="time"))
    fresh.set_axis(fresh.index.floor("D")).drop(columns="volume").to_csv(data := tmp_path / "a.csv")
    for days in (0, 1):  # when the file was saved
        os.utime(data, (0, today.timestamp() - 86_400 * days))
        run("--predict", folder, "--data", data)
        said = capsys.readouterr().out
        assert f"after that of {fresh.index[-2 - days]:%F}" in said and "lacks volume" in said
    walk(100, seed=1, bar="h").to_csv(data)
    assert "needs bars of 1 days" in refusal(capsys, "--evaluate", folder, "--data", data)


def test_a_leak_is_no_win_anywhere(tmp_path, capsys):
    leaky = CANDLES.assign(soon=CANDLES.close.pct_change().shift(-1))
    flags = ["--features", "soon", "--learning-rate", "0.02", "--end", "2016"]
    _, results = train(folder := tmp_path / "run", leaky, *flags)
    assert results["sharpe_difference"]["low"] > 0 and results["timing_p"] < 0.05
    leaky[720:].to_csv(data := tmp_path / "few.csv")
    run("--evaluate", folder, "--data", data)
    for each in (results, outputs(folder / "evaluation")[1]):
        assert not each["beats_hold"] and "No win, since soon may" in each["verdict"]
    run("--predict", folder)
    assert "Do not trust it: soon" in capsys.readouterr().out


def test_an_interval_resamples_a_file(tmp_path):
    (hours := walk(100, seed=1, bar="h").assign(mood=range(100))).to_csv(tmp_path / "a.csv")
    flags = ["--data", str(tmp_path / "a.csv"), "--features", "mood", "--interval"]
    days, day = dqn_btc.get_candles(dqn_btc.parse_args([*flags, "1d"]))[0], hours[24:48]
    ohlc = [day.open.iloc[0], day.high.max(), day.low.min(), day.close.iloc[-1]]
    assert days.loc["2015-01-02"].tolist() == pytest.approx([*ohlc, day.volume.sum(), 47])
    assert len(days) == 4  # the fifth is unfinished
    for interval in ("15m", "90m"):
        with pytest.raises(dqn_btc.UsageError, match="multiple"):
            dqn_btc.get_candles(dqn_btc.parse_args([*flags, interval]))


@pytest.mark.parametrize(
    "flag", ["--start=01/02/2020", "--end=2020-13", "--split=2020", "--symbol=../x"]
)
def test_a_flag_in_doubt_is_refused(capsys, flag):
    assert flag.split("=")[0] in refusal(capsys, flag)


def test_no_file_of_the_users_is_replaced(tmp_path, capsys):
    train(folder := tmp_path / "run", CANDLES, "--end", "2016", "--epochs", "1")
    CANDLES.to_csv(mine := tmp_path / "trades.csv")
    for flags in (["--data", mine], ["--evaluate", folder]):
        assert "pick another" in refusal(capsys, *flags, "--run-dir", tmp_path)
    assert mine.read_text() == CANDLES.to_csv(lineterminator="\n")
    assert "too short" in refusal(capsys, "--data", mine, "--end=2015", "--run-dir", tmp_path / "b")
    assert not (tmp_path / "b").exists()


def test_a_copy_with_other_features_is_refused(tmp_path, capsys):
    train(folder := tmp_path / "run", CANDLES, "--end", "2016", "--epochs", "1")
    mine = edited("dqn_btc", tmp_path, {"rolling(20": "rolling(100"})
    for flag in ("--evaluate", "--resume", "--predict"):
        assert "script.py" in refusal(capsys, flag, folder, script=mine)


def test_any_module_serves_as_the_network(tmp_path, monkeypatch):
    class Plain(torch.nn.Sequential):
        def __init__(self, features, hidden, ensemble, actions):
            super().__init__(torch.nn.BatchNorm1d(features), torch.nn.Linear(features, actions))

        def forward(self, features, position):
            return super().forward(features)

    monkeypatch.setattr(dqn_btc, "QNetwork", Plain)
    train(tmp_path / "run")
    assert dqn_btc.load_model(tmp_path / "run")[0].network[0].num_batches_tracked == 10 * 2


def test_the_recipes_do_what_they_say(tmp_path):
    rising = CANDLES.assign(close=np.arange(800.0) + 1)
    assert with_recipe("new_indicator", tmp_path).make_features(rising).rsi.iloc[-1] == 1
    market = with_recipe("drawdown_reward", tmp_path).Market(CANDLES, "", 0, 0)
    held = np.ones(200, int)
    wealth = np.log(np.append(1000, market.equity(1, held)))
    paid = market.reward(np.arange(200), np.append(0, held[1:]), held).sum()
    deepest = (np.maximum.accumulate(wealth) - wealth).max()
    assert paid == pytest.approx(wealth[-1] - wealth[0] - deepest / 2)


@pytest.mark.parametrize("name", ["v1/dqn_btc", "v1_ad84416/btc_shorts"])
def test_an_upgraded_run_acts_and_goes_on_as_its_release_did(tmp_path, name):
    then = read_json(ROOT / "tests/stored_runs/v1_ad84416/btc_shorts.json")[name.split("/")[1]]
    model, _ = dqn_btc.load_model(folder := stored_run(name, tmp_path))
    rows = torch.tensor(np.random.RandomState(0).normal(0, 0.3, (30, len(model.mean)))).float()
    assert "".join(map(str, dqn_btc.greedy(model, rows.numpy()).ravel())) == then["actions"]
    q = model(rows[:2], torch.tensor([0, 1])).mean(dim=0).ravel().tolist()
    assert q == pytest.approx(then["mean_q_of_rows_0_in_cash_and_1_long"], abs=1e-5)
    old = pd.read_csv(folder / "metrics.csv").td_loss.tolist()
    run("--resume", folder, "--epochs", 13)
    losses = pd.read_csv(folder / "metrics.csv").td_loss[: len(old) + 2].tolist()
    assert losses == pytest.approx(old + then["td_loss_on_resume"], rel=1e-4)


@pytest.mark.slow
def test_it_learns_an_honest_signal_and_shorts_add_to_it(tmp_path):
    flags = "--features mood --folds 1 --epochs 60 --num-envs 8 --updates 5 --ensemble 5"
    candles = planted(3000, seed=101, fit=0.3)
    long, both = (
        train(tmp_path / x, candles, *flags.split(), x)[1] for x in ("--fee=0.001", "--short")
    )
    assert long["beats_hold"] and both["beats_hold"]
    assert both["strategies"]["dqn"]["sharpe"] > long["strategies"]["dqn"]["sharpe"] > 2
