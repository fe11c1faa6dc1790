import os
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from btc_runs import CANDLES, no_pictures, outputs, refusal, train  # noqa: F401
from btc_synthetic import against_the_rule, ar1_candles
from trainers import ROOT

import dqn_btc


def make_agent(*flags):
    market = dqn_btc.Market(CANDLES, "", 0.001, 0)
    features = torch.tensor(market.features.to_numpy(np.float32))
    return dqn_btc.Agent(dqn_btc.parse_args(list(flags)), market, features, 300), market, features


def test_a_plain_ledger_agrees_with_equity(tmp_path):
    backtest, results = train(tmp_path / "run", CANDLES, "--fee", "0.002", "--slippage", "0.001")
    assert list(backtest) == ["time", "open", "close", "position", "equity"]
    assert pd.to_datetime(backtest.time).tolist() == CANDLES.index[400:].tolist()
    cash, coins, fills = 1000.0, 0.0, 0
    for bar in backtest.itertuples():
        if bar.position == 1 and cash:
            cash, coins, fills = 0.0, cash * 0.998 / (bar.open * 1.001), fills + 1
        elif bar.position == 0 and coins:
            cash, coins, fills = coins * bar.open * 0.999 * 0.998, 0.0, fills + 1
        assert bar.equity == pytest.approx(cash + coins * bar.close, rel=1e-9)
    strategies = results["strategies"]
    assert strategies["dqn"]["trades"] == strategies["random"]["trades"] == fills > 10
    assert strategies["dqn"]["total_return"] == pytest.approx(bar.equity / 1000 - 1)
    held = 0.998 / 1.001 * bar.close / backtest.open[0] - 1
    assert strategies["buy_and_hold"]["total_return"] == pytest.approx(held)
    lines = dqn_btc.kdj(CANDLES).shift()[400:]
    assert strategies["kdj"]["exposure"] == (lines.K > lines.D).mean()
    assert strategies["kdj"]["trades"] == np.abs(np.diff(1 * (lines.K > lines.D), prepend=0)).sum()
    assert strategies["dqn"]["exposure"] == strategies["random"]["exposure"]


@pytest.mark.parametrize("cut", [400, 517, 600])  # the start of each fold, and inside one
def test_later_bars_change_no_earlier_position_or_fold(tmp_path, cut):
    changed = pd.concat([CANDLES[:cut], 3 * ar1_candles(800, -0.5, seed=9, noise=0.1)[cut:]])
    before, after = train(tmp_path / "a")[0].position, train(tmp_path / "b", changed)[0].position
    # The position in bar `cut` itself was decided at the close before it.
    assert before[: cut - 399].equals(after[: cut - 399])
    assert not before.equals(after)
    logs = [pd.read_csv(tmp_path / name / "metrics.csv").query("fold == 1") for name in "ab"]
    for column in ("td_loss", "episodic_return", "validation_return"):
        assert logs[0][column].equals(logs[1][column])


def test_a_decision_sees_its_own_close_and_fills_in_the_next_bar():
    def long_after_a_one(features, position):
        return torch.cat([features, 0 * features, 1 - features], dim=1)[None]

    features = torch.tensor([[0.0], [0], [1], [0], [1], [1]])
    assert dqn_btc.trade(long_after_a_one, features, 2, 6, position=0).tolist() == [0, 1, 0, 1]


def test_replay_holds_whole_episodes_from_the_training_bars_alone():
    agent, market, features = make_agent("--start-e", "0.5")
    dqn_btc.explore(agent, market, features, 50, np.random.default_rng(0))
    t, position, action = agent.replay.rows.reshape(50, 200, 4).transpose(2, 0, 1)[:3].astype(int)
    assert (np.diff(t) == 1).all() and t.max() + 1 < 300 and len(set(t[:, 0])) > 20
    assert (position[:, 1:] == dqn_btc.NEXT_POSITION[position, action][:, :-1]).all()

    agent.replay.size = 1
    agent.replay.add(np.array([[[7, 0, dqn_btc.BUY]]]))
    batch = agent.replay.sample(1, np.random.default_rng(0))
    assert batch.features.equal(features[7:8]) and batch.next_features.equal(features[8:9])
    gain = np.log(0.999 * CANDLES.close.iloc[8] / CANDLES.open.iloc[8])
    assert batch.reward.item() * agent.replay.unit == pytest.approx(gain)
    assert (batch.position.item(), batch.next_position.item()) == (0, 1)


def test_double_target_by_hand():
    batch = dqn_btc.Batch(None, None, None, torch.tensor([1.0]), None, None)
    online, target = torch.tensor([[[0.0, 5, 1]]]), torch.tensor([[[9.0, 2, 7]]])
    assert dqn_btc.td_target(batch, lambda *_: online, lambda *_: target, 0.5).item() == 2


def test_the_target_follows_and_the_network_knows_its_position():
    agent, market, features = make_agent()
    rng = np.random.default_rng(0)
    dqn_btc.explore(agent, market, features, 2, rng)
    old = agent.target.weights[0].clone()
    dqn_btc.update(agent.replay.sample(32, rng), agent, gamma=0.9, tau=0.25)
    assert not agent.online.weights[0].equal(old)
    expected = 0.75 * old + 0.25 * agent.online.weights[0]
    torch.testing.assert_close(agent.target.weights[0], expected, atol=1e-6, rtol=0)
    flat, long = agent.online(features[[5, 5]], torch.tensor([0, 1]))[0]
    assert not flat.allclose(long)


def test_the_checkpoint_that_trades_is_the_best_on_validation(tmp_path):
    backtest, _ = train(tmp_path / "run", CANDLES, "--epochs", "40", "--learning-rate", "0.02")
    log = pd.read_csv(tmp_path / "run/metrics.csv").query("fold == 1")
    assert log.epsilon.tolist() == pytest.approx(np.linspace(1, 0.01, 40))
    agent, _, features = make_agent("--ensemble", "2")
    agent.load_state_dict(torch.load(tmp_path / "run/checkpoint.pt")["parts"]["agent0"])
    held = dqn_btc.trade(agent.best, features, 320, 400, 0)
    score = np.log(dqn_btc.Market(CANDLES, "", 0.001, 0.0005).equity(320, held)[-1] / 1000)
    assert score == pytest.approx(log.validation_return.max())
    assert (
        backtest.position[:200].tolist()
        == dqn_btc.trade(agent.best, features, 400, 600, 0).tolist()
    )


def test_the_model_that_ships_is_chosen_as_the_scored_ones_are(tmp_path):
    train(tmp_path / "run", CANDLES, "--epochs", "40", "--learning-rate", "0.02", "--folds", "1")
    scores = pd.read_csv(tmp_path / "run/metrics.csv").query("fold == 2").validation_return.dropna()
    assert scores.max() > scores.iloc[-1]  # so the last epoch's weights would not do
    _, _, features = make_agent()
    held = dqn_btc.trade(dqn_btc.load_network(tmp_path / "run")[0], features, 640, 800, 0)
    equity = dqn_btc.Market(CANDLES, "", 0.001, 0.0005).equity(640, held)
    assert np.log(equity[-1] / 1000) == pytest.approx(scores.max())
    assert torch.load(tmp_path / "run/checkpoint.pt")["parts"]["agent1"]["replay"][:, 0].max() < 639


def test_a_stored_run_goes_on_as_its_own_release_would_have(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored_runs/v1/dqn_btc", tmp_path / "run")
    dqn_btc.main(["--resume", str(run), "--epochs", "4"])
    log = pd.read_csv(run / "metrics.csv")
    released = [0.110079, 0.080999, 0.174081, 0.144332, 0.393633, 0.432424]
    assert log.td_loss[6:].tolist() == pytest.approx(released, rel=1e-4)
    assert log.query("fold == 3").validation_return.isna().all()  # it trained on every bar
    last = torch.load(run / "checkpoint.pt")["parts"]["agent2"]["online"]
    assert torch.load(run / "policy.pt")["q"]["weights.0"].equal(last["weights.0"])


def test_more_folds_bring_no_more_saves(tmp_path, monkeypatch):
    saves = []
    monkeypatch.setattr(dqn_btc, "SAVE_EVERY", 1e9)
    monkeypatch.setattr(torch, "save", lambda content, file: saves.append("parts" in content))
    train(tmp_path / "run", CANDLES, "--folds", "12", "--epochs", "1")
    assert sum(saves) == 1


@pytest.mark.parametrize("crash", [False, True])
def test_a_stopped_run_ends_as_an_unbroken_one(tmp_path, monkeypatch, crash):
    whole, whole_results = train(tmp_path / "whole")
    explore, calls = dqn_btc.explore, []
    monkeypatch.setattr(dqn_btc, "SAVE_EVERY", 0 if crash else 30)

    def stop_in_the_second_fold(*args):
        calls.append(1)
        if len(calls) == 17 and crash:
            raise SystemExit(1)  # which, like a kill, saves nothing
        if len(calls) == 17:
            os.kill(os.getpid(), signal.SIGINT)
        return explore(*args)

    monkeypatch.setattr(dqn_btc, "explore", stop_in_the_second_fold)
    with pytest.raises(SystemExit):
        train(tmp_path / "broken")
    monkeypatch.setattr(dqn_btc, "SAVE_EVERY", 30)
    (tmp_path / "broken.csv").unlink()  # the checkpoint has the candles
    dqn_btc.main(["--resume", str(tmp_path / "broken")])
    backtest, results = outputs(tmp_path / "broken")
    assert len(calls) == 36 + crash
    assert backtest.equals(whole)
    for key in ("strategies", "sharpe_difference", "steps", "updates"):
        assert results[key] == whole_results[key]
    logs = [pd.read_csv(tmp_path / name / "metrics.csv") for name in ("whole", "broken")]
    assert logs[0].td_loss.equals(logs[1].td_loss)


def test_predict_evaluate_and_load_policy_agree(tmp_path, capsys):
    run = tmp_path / "run"
    _, trained = train(run, CANDLES[:700])
    assert "0 bars after training ended" in refusal(capsys, "--evaluate", run)
    CANDLES.to_csv(newer := tmp_path / "newer.csv")
    dqn_btc.main(["--evaluate", str(run), "--data", str(newer)])
    backtest, _ = outputs(run / "evaluation")
    assert pd.to_datetime(backtest.time).tolist() == CANDLES.index[700:].tolist()
    assert outputs(run)[1] == trained

    policy, features, position = dqn_btc.load_policy(run), dqn_btc.make_features(CANDLES), 0
    for row, expected in zip(features[699:-1].to_numpy(), backtest.position, strict=True):
        position = dqn_btc.NEXT_POSITION[position, policy([*row, position])]
        assert position == expected

    capsys.readouterr()
    dqn_btc.main(["--predict", str(run), "--data", str(newer)])
    flat, long = (policy([*features.iloc[-1], position]) for position in (0, 1))
    said = capsys.readouterr().out
    assert ("buy" in said, "sell" in said) == (flat == dqn_btc.BUY, long == dqn_btc.SELL)

    ar1_candles(100, 0, seed=1, bar="h").to_csv(newer)
    assert "needs bars of 1 days" in refusal(capsys, "--predict", run, "--data", newer)
    CANDLES.drop(columns="volume").to_csv(newer)
    dqn_btc.main(["--predict", str(run), "--data", str(newer)])
    assert "lacks volume" in capsys.readouterr().err


def test_a_simulated_run_is_marked_and_cannot_predict(tmp_path, capsys):
    dqn_btc.main(["--smoke", "--run-dir", str(tmp_path / "run")])
    assert "SIMULATED" in capsys.readouterr().out
    assert outputs(tmp_path / "run")[1]["simulated"] is True
    assert "SIMULATED" in refusal(capsys, "--predict", tmp_path / "run")


def test_a_short_file_is_refused_before_any_folder_is_made(tmp_path, capsys):
    CANDLES[:519].to_csv(data := tmp_path / "short.csv")
    assert "too short" in refusal(capsys, "--data", data, "--run-dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert train(tmp_path / "enough", CANDLES[:520])[1]["test_bars"] == 260


def test_a_market_that_never_moves(tmp_path):
    _, results = train(tmp_path / "run", CANDLES * 0 + 5, "--fee", "0", "--slippage", "0")
    assert results["strategies"]["dqn"]["sharpe"] == 0 and not results["beats_hold"]


@pytest.mark.slow
def test_it_learns_a_planted_signal():
    results, rule = against_the_rule(ar1_candles(3000, 0.5, seed=1), ["--folds", "1"])
    assert results["strategies"]["dqn"]["sharpe"] > 0.8 * rule > 2
    assert results["beats_hold"]
