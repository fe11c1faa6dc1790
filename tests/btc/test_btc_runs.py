import itertools
import os
import shutil
import signal
import sys
import time

import numpy as np
import pandas as pd
import pytest
import torch
from btc_runs import CANDLES, broker, outputs, refusal, run, train
from matplotlib.figure import Figure
from trainers import ROOT, edited, read_json, stored_run, weights, with_recipe

import dqn_btc
from rigs.btc_markets import planted, walk
from tools import upgrade_run

MARKET = dqn_btc.Market(CANDLES, "", 0.001, 0.0005)


def replay_before(edge, size=None, markets=(MARKET,)):
    return dqn_btc.ReplayBuffer([*map(dqn_btc.try_every_action, markets)], edge, size)


def test_replay_holds_every_choice_at_every_bar_that_had_closed():
    rows = replay_before(CANDLES.index[320]).rows
    np.testing.assert_allclose(rows.next_features, MARKET.features[1:320], rtol=1e-6)
    earned = np.log(CANDLES.close).diff()[1:320]
    np.testing.assert_allclose(rows.rewards[:, 1, dqn_btc.HOLD], earned / earned.std(ddof=0), 1e-4)
    assert not rows.rewards[:, 0, dqn_btc.SELL].any()
    assert replay_before(CANDLES.index[320], 50).rows.rewards.shape == (50, 2, 3)
    # A bar of another asset that opens before the edge, but closes after it, is left out.
    assert len(replay_before(CANDLES.index[320] + pd.Timedelta(hours=14))) == 319


def test_a_reward_over_holding_has_the_same_unit_and_a_new_layer_learns(tmp_path):
    edits = {
        ".clip(min=WORST_REWARD)": " - self.growth(t, 1, 1)",
        "        self.headings =": "        self.layer = nn.Linear(1, 1)\n        self.headings =",
    }
    mine = edited("dqn_btc", tmp_path, edits)
    history = mine.try_every_action(mine.Market(CANDLES, "", 0.001, 0.0005))
    replay = mine.ReplayBuffer([history], CANDLES.index[320], None)
    plain = replay_before(CANDLES.index[320]).rows.rewards
    np.testing.assert_allclose(replay.rows.rewards, plain - plain[:, 1:, 1:2], atol=1e-5)
    learner = mine.Learner(mine.parse_args([]), replay)
    assert learner.online.layer.weight in set(learner.optimizer.param_groups[0]["params"])


def test_the_target_by_hand():
    learner = dqn_btc.Learner(dqn_btc.parse_args([]), replay := replay_before(CANDLES.index[320]))
    next_values = torch.tensor([[[0.0, 1, 0], [0, 2, 1]]])  # so a long is worth 1 more than cash
    learner.target.forward = lambda features: next_values
    batch = replay.sample(1, np.random.default_rng(0), "cpu")
    batch = batch._replace(rewards=torch.full((1, 2, 3), 0.25))
    targets = 0.25 + 0.5 * np.array([[1, 0, 0], [1, 1, 0]])
    assert dqn_btc.update(batch, learner, 0.5)["td_loss"] == pytest.approx(np.mean(targets**2))


def test_no_tensor_stays_behind_on_the_cpu():
    args = dqn_btc.Namespace(**vars(dqn_btc.parse_args([])) | {"device": "meta"})
    learner = dqn_btc.Learner(args, replay := replay_before(CANDLES.index[320]))
    learner.optimizer.step = lambda: None  # a fused step needs a real device
    batch = replay.sample(8, np.random.default_rng(0), "meta")
    assert dqn_btc.update(batch, learner, 0.9)["td_loss"].is_meta


def test_later_bars_of_another_asset_change_no_earlier_position(tmp_path):
    other = walk(800, seed=8, echo=0.3)
    later = walk(800, seed=9, echo=-0.5)[400:]
    changed = pd.concat([other[:400], later * other.open.iloc[400] / later.open.iloc[0]])
    held = []
    for name, candles in ("a", other), ("b", changed):
        candles.to_csv(tmp_path / "other.csv")
        backtest, _ = train(tmp_path / name, CANDLES, "--data", tmp_path / "other.csv")
        held.append(backtest.position[:400])
    assert held[0][:200].equals(held[1][:200]) and not held[0].equals(held[1])


def test_the_ledger_of_several_assets_agrees_with_a_broker(tmp_path, capsys):
    assets = {
        "run.csv": CANDLES,
        "late/run.csv": walk(800, seed=6, echo=0.3)[650:],
        "./=weekdays.csv": walk(500, seed=7, echo=0.3, bar="B").drop(columns="volume"),
    }
    (tmp_path / "late").mkdir()
    for name, candles in assets.items():
        candles.to_csv(tmp_path / name)
    files = [tmp_path / name for name in assets]
    backtest, results = train(folder := tmp_path / "run", CANDLES, "--short", "--data", *files)
    assert backtest.asset.unique().tolist() == [*assets] == [*results["assets"]]
    total = pd.Series(0.0, CANDLES.index[400:])
    for name, rows in backtest.groupby("asset"):
        bars = assets[name].loc[pd.to_datetime(rows.time)]
        rate = 0.05 * 365 / dqn_btc.bars_per_year(assets[name].index)
        equity = broker(bars, rows.position, 0.001, 0.0005, rate)
        assert rows.position.nunique() > 1 and rows.equity.tolist() == pytest.approx(equity)
        assert results["assets"][name]["dqn"]["total_return"] == pytest.approx(equity[-1] / 1e3 - 1)
        total += pd.Series(equity, bars.index).reindex(total.index).ffill().fillna(1000)
    returns = total / total.shift(fill_value=3000) - 1
    whole = results["strategies"]["dqn"]
    assert whole["total_return"] == pytest.approx(total.iloc[-1] / 3000 - 1)
    assert whole["sharpe"] == pytest.approx(returns.mean() / returns.std() * 365**0.5)

    run("--predict", folder)
    assert pd.read_csv(folder / "predictions.csv").asset.tolist() == [*assets]
    assert "name one of" in refusal(capsys, "--data", *files, "--split", "2016-01-01=2")
    CANDLES.shift(8, "h").to_csv(files[1])
    assert "different times" in refusal(capsys, "--data", *files)
    walk(800, seed=1, bar="h").to_csv(files[1])
    assert "differ in length" in refusal(capsys, "--data", *files)


def test_the_report_names_each_asset_in_a_legend_that_covers_no_price():
    names = ["a.csv", "_b.csv"]
    markets = [dqn_btc.Market(CANDLES, name, 0, 0) for name in names]
    axes = Figure().subplots()
    dqn_btc.draw_prices(axes, [dqn_btc.open_account(each, 400, [1] * 400) for each in markets])
    legend = axes.get_legend()
    assert [text.get_text().strip() for text in legend.texts] == ["Long", *names]
    assert len({line.get_color() for line in legend.get_lines()}) == 3
    assert legend.get_window_extent().y0 >= axes.bbox.y1 - 1 and not axes.texts


def test_a_split_applies_to_the_asset_that_it_names(tmp_path):
    raw = CANDLES.copy()
    raw.loc[:"2015-12-31", dqn_btc.PRICES] *= 2
    raw.to_csv(tmp_path / "a.csv")
    CANDLES.to_csv(tmp_path / "b.csv")
    flags = ["--data", f"{tmp_path}/a.csv", f"{tmp_path}/b.csv", "--split", "a.csv:2016-01-01=2"]
    np.testing.assert_allclose(*dqn_btc.get_candles(dqn_btc.parse_args(flags)).values())


@pytest.mark.skipif(sys.platform != "linux", reason="only there is a file's name any bytes")
def test_a_file_name_in_latin_1_is_reported_and_drawn(tmp_path):
    CANDLES.to_csv(data := tmp_path / os.fsdecode(b"$pr\xe9cio$.csv"))
    dqn_btc.main(["--smoke", "--data", str(data), "--run-dir", str(folder := tmp_path / "run")])
    assert outputs(folder)[1]["source"] == "$pr\ufffdcio$.csv" and (folder / "report.png").exists()


def test_calls_are_logged_and_scored_once_their_bars_have_closed(tmp_path, monkeypatch):
    train(folder := tmp_path / "run", CANDLES, "--end", "2016")
    data = folder.with_suffix(".csv")

    def at(bar, hours, *flags):
        """Run when this bar is this old, on a file that ends with it."""
        now = (CANDLES.index[bar] + pd.Timedelta(hours=hours)).timestamp()
        CANDLES[: bar + 1].to_csv(data)
        os.utime(data, (now, now))
        monkeypatch.setattr(dqn_btc.time, "time", lambda: now)
        run(*flags)

    for bar in 732, 733, 733, 735, 736, 737:
        at(bar, 0.5, "--predict", folder)
    at(737, 12, "--evaluate", folder)  # whose bar is still forming
    forward = read_json(folder / "evaluation/forward.json")
    assert (forward["logged_calls"], forward["scored_calls"], forward["late_calls"]) == (6, 4, 0)
    calls = pd.read_csv(folder / "predictions.csv").drop_duplicates("last_bar")[:4]
    held = [0]
    for call in calls.itertuples():
        action = call.from_long if held[-1] else call.from_cash
        held.append({"buy": 1, "sell": 0, "hold": held[-1]}[action])
    held.insert(3, held[2])  # for the day with no call
    equity = broker(CANDLES[732:737], held[1:], 0.001, 0.0005)
    assert any(held) and forward["total_return"] == pytest.approx(equity[-1] / 1000 - 1)

    at(760, 21, "--predict", folder)  # when most of that bar's move is known
    at(799, 30, "--evaluate", folder)
    forward = read_json(folder / "evaluation/forward.json")
    assert (forward["scored_calls"], forward["late_calls"]) == (6, 1)
    equity = broker(CANDLES[732:762], [1] * 30, 0.001, 0.0005)
    assert forward["buy_and_hold"] == pytest.approx(equity[-1] / 1000 - 1)
    assert outputs(folder / "evaluation")[1]["test_bars"] == 69


def test_a_call_is_scored_on_adjusted_prices_but_not_on_another_asset_of_its_name():
    last = CANDLES[700:710]
    calls = pd.DataFrame({"last_bar": last.index, "close": last.close.to_numpy(), "asset": "a.csv"})
    calls["called_at"] = calls.last_bar + pd.Timedelta(days=1)

    def scored(candles, name):
        return len(dqn_btc.calls_by_bar(calls, dqn_btc.Market(candles, name, 0, 0), candles))

    adjusted = CANDLES.mul(np.where(np.arange(800) < 705, 0.49, 0.5), axis=0).round(2)
    assert scored(CANDLES, "renamed.csv") == scored(adjusted, "a.csv") == 10
    assert scored(walk(800, seed=6), "a.csv") == 0


def test_a_stopped_run_has_no_model_and_ends_as_an_unbroken_one(tmp_path, monkeypatch, capsys):
    whole, check, calls = train(tmp_path / "whole")[0], dqn_btc.latest_return, iter(range(-16, 99))

    def check_or_stop(*args):
        if next(calls) == 0:
            signal.raise_signal(signal.SIGINT)
        return check(*args)

    monkeypatch.setattr(dqn_btc, "latest_return", check_or_stop)
    with pytest.raises(SystemExit):
        train(tmp_path / "broken")
    (tmp_path / "broken.csv").unlink()  # the checkpoint has the candles
    assert "not finished" in refusal(capsys, "--predict", tmp_path / "broken")
    run("--resume", tmp_path / "broken")
    assert outputs(tmp_path / "broken")[0].equals(whole)
    calls = iter([1, 0])
    with pytest.raises(SystemExit):
        run("--resume", tmp_path / "broken", "--epochs", "20")
    assert dqn_btc.load_agent(tmp_path / "broken")[1]["until"].startswith("2017-03-10")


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


def test_another_file_of_the_same_name_is_used_only_if_typed(tmp_path, monkeypatch, capsys):
    train(folder := tmp_path / "run", CANDLES, "--end", "2016", "--epochs", "1")
    (shared := tmp_path / "shared").mkdir()
    shutil.copy(folder / "policy.pt", shared)
    monkeypatch.chdir(tmp_path)
    kin = CANDLES.mul(walk(800, seed=6).close ** 0.5, axis=0)
    kin["open"] = kin.close.shift().bfill().clip(kin.low, kin.high)
    for other in kin, CANDLES.shift(30, "D"):  # the second would be scored on bars that it learnt
        other.to_csv("run.csv")
        assert "other prices" in refusal(capsys, "--evaluate", shared)
        assert "other prices" in refusal(capsys, "--predict", folder)
    assert not (shared / "evaluation").exists() and not (folder / "predictions.csv").exists()
    run("--predict", shared, "--data", "run.csv")

    revised = CANDLES / 10  # as after a split, and its last training bar was still forming
    last = revised.index[730]
    revised.loc[last, ["open", "close"]] = revised.loc[last, ["close", "open"]].to_numpy()
    for same in revised, revised[730:], revised[750:]:
        same.to_csv("run.csv")
        run("--predict", shared)
    assert len(pd.read_csv(shared / "predictions.csv")) == 4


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
    days, day = dqn_btc.get_candles(dqn_btc.parse_args([*flags, "1d"]))["a.csv"], hours[24:48]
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


@pytest.fixture(scope="module")
def brief_run(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("brief") / "run", CANDLES, "--end=2016", "--epochs=1")
    return folder


def test_no_file_of_the_users_is_replaced(brief_run, tmp_path, capsys):
    CANDLES.to_csv(mine := tmp_path / "trades.csv")
    for flags in (["--data", mine], ["--evaluate", brief_run]):
        assert "pick another" in refusal(capsys, *flags, "--run-dir", tmp_path)
    assert mine.read_text() == CANDLES.to_csv(lineterminator="\n")
    assert "too short" in refusal(capsys, "--data", mine, "--end=2015", "--run-dir", tmp_path / "b")
    assert not (tmp_path / "b").exists()


def test_a_copy_with_other_features_is_refused(brief_run, tmp_path, capsys):
    mine = edited("dqn_btc", tmp_path, {"rolling(20": "rolling(100"})
    for flag in ("--evaluate", "--resume", "--predict"):
        assert "script.py" in refusal(capsys, flag, brief_run, script=mine)


def test_any_module_serves_as_the_network(tmp_path, monkeypatch):
    class Plain(torch.nn.Sequential):
        def __init__(self, features, actions, width):
            super().__init__(torch.nn.BatchNorm1d(features), torch.nn.Linear(features, actions))

        def forward(self, features, position):
            return super().forward(features)

    monkeypatch.setattr(dqn_btc, "QNetwork", Plain)
    train(tmp_path / "run")
    assert dqn_btc.load_agent(tmp_path / "run")[0].network[0].num_batches_tracked == 10 * 2


def test_the_recipes_do_what_they_say(tmp_path):
    rising = CANDLES.assign(close=np.arange(800.0) + 1)
    assert with_recipe("new_indicator", tmp_path).make_features(rising).rsi.iloc[-1] == 1
    window = with_recipe("past_bars", tmp_path).make_features(CANDLES)
    assert window["close 3 bars ago"].iloc[10] == window.close.iloc[7]
    market = with_recipe("drawdown_reward", tmp_path).Market(CANDLES, "", 0, 0)
    wealth = np.log(CANDLES.close[:200])
    paid = market.reward(np.arange(199), 1, 1).sum()
    deepest = (wealth.cummax() - wealth).max()
    assert paid == pytest.approx(wealth.iloc[-1] - wealth.iloc[0] - deepest / 2)


@pytest.mark.parametrize("name", ["v1/dqn_btc", "v1_ad84416/btc_shorts"])
def test_an_upgraded_run_acts_as_its_release_did_and_goes_on(tmp_path, name):
    then = read_json(ROOT / "tests/stored_runs/v1_ad84416/btc_shorts.json")[name.split("/")[1]]
    agent, _ = dqn_btc.load_agent(folder := stored_run(name, tmp_path))
    rows = torch.tensor(np.random.RandomState(0).normal(0, 0.3, (30, len(agent.mean)))).float()
    assert "".join(map(str, agent.act(rows.numpy()).ravel())) == then["actions"]
    q = agent(rows[:2])[[0, 1], [0, 1]].ravel().tolist()
    assert q == pytest.approx(then["mean_q_of_rows_0_in_cash_and_1_long"], abs=1e-5)
    old = pd.read_csv(folder / "metrics.csv").td_loss.tolist()
    run("--resume", folder, "--epochs", 13)
    losses = pd.read_csv(folder / "metrics.csv").td_loss.tolist()
    assert losses[: len(old)] == pytest.approx(old) and len(losses) > len(old)


def test_a_run_of_format_2_repeats_its_backtest_unless_it_is_an_edited_copys(tmp_path, capsys):
    stored = ROOT / "tests/stored_runs/v2_54cf093/btc_shorts"
    run("--resume", folder := stored_run("v2_54cf093/btc_shorts", tmp_path))
    assert read_json(stored / "results.json")["verdict"].split(",")[0] in capsys.readouterr().out
    assert (folder / "format2/policy.pt").read_bytes() == (stored / "policy.pt").read_bytes()
    (shutil.copytree(stored, tmp_path / "mine") / "script.py").write_text("an edited copy")
    with pytest.raises(SystemExit, match=r"^2$"):
        upgrade_run.main([str(tmp_path / "mine")])
    assert (tmp_path / "mine/policy.pt").read_bytes() == (stored / "policy.pt").read_bytes()


@pytest.mark.slow
def test_it_learns_an_honest_signal_and_shorts_add_to_it(tmp_path):
    flags = "--features mood --folds 1 --epochs 60"
    candles = planted(3000, seed=101, fit=0.3)
    long, both = (
        train(tmp_path / x, candles, *flags.split(), x)[1] for x in ("--fee=0.001", "--short")
    )
    assert long["beats_hold"] and both["beats_hold"]
    assert both["strategies"]["dqn"]["sharpe"] > long["strategies"]["dqn"]["sharpe"] > 2
