"""What a user does to the network in a copy of the script must work with no other change."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import dqn_btc

SOURCE = Path(dqn_btc.__file__).read_text(encoding="utf-8")
PLAIN = """class QNetwork(nn.Module):
    def __init__(self, num_features, hidden_size, ensemble, num_actions=3):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(num_features + 1, hidden_size),
            {layer},
            nn.Linear(hidden_size, num_actions),
        )

    def forward(self, features, position):
        return self.layers(torch.cat([features, position[:, None]], dim=1))


"""


def trained_copy(folder, layer):
    """A copy whose QNetwork is a plain module with this layer, after a smoke run in `folder`."""
    path = folder / "mine.py"
    edited, count = re.subn(r"(?s)class QNetwork.*?\n\n\n", PLAIN.format(layer=layer), SOURCE)
    assert count == 1
    path.write_text(edited, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("mine", path)
    mine = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(mine)
    mine.draw_report = mine.Run.draw_curves = lambda *args: None  # most of a smoke run's time
    mine.main(["--smoke", "--run-dir", str(folder / "run")])
    return mine


def first_agent(folder):
    return torch.load(folder / "run/checkpoint.pt")["parts"]["agent0"]


def test_a_plain_module_trains_saves_resumes_and_loads(tmp_path):
    mine = trained_copy(tmp_path, "nn.ReLU()")
    before = first_agent(tmp_path)["online"]["layers.0.weight"]
    mine.main(["--resume", str(tmp_path / "run"), "--epochs", "3"])
    assert not first_agent(tmp_path)["online"]["layers.0.weight"].equal(before)

    mine.main(["--evaluate", str(tmp_path / "run")])
    backtest = pd.read_csv(tmp_path / "run/evaluation/backtest.csv")
    rows = mine.make_features(mine.simulate_candles(3000)).to_numpy()[599:699]
    policy, position = mine.load_policy(tmp_path / "run"), 0
    for row, expected in zip(rows, backtest.position, strict=False):
        position = mine.NEXT_POSITION[position, policy([*row, position])]
        assert position == expected


def test_batch_norm_learns_in_updates_alone_and_the_target_follows(tmp_path):
    mine = trained_copy(tmp_path, "nn.BatchNorm1d(hidden_size)")
    agent = first_agent(tmp_path)
    assert agent["online"]["layers.1.num_batches_tracked"] == 2 * 5  # epochs x updates
    assert agent["target"]["layers.1.running_mean"].equal(agent["online"]["layers.1.running_mean"])

    network, _ = mine.load_network(tmp_path / "run")
    rows = torch.tensor(mine.make_features(mine.simulate_candles(50)).to_numpy(np.float32))
    one_by_one = [mine.greedy(network, row[None])[0] for row in rows]
    np.testing.assert_array_equal(one_by_one, mine.greedy(network, rows))


def test_dropout_is_off_in_checks_backtests_and_load_policy(tmp_path):
    mine = trained_copy(tmp_path, "nn.Dropout(0.9)")
    market = mine.Market(mine.simulate_candles(600), "", 0.001, 0.0005)
    features = torch.tensor(market.features.to_numpy(np.float32))
    agent = mine.Agent(mine.parse_args(["--smoke"]), market, features, 240)
    agent.load_state_dict(first_agent(tmp_path))
    agent.best.eval()
    held = mine.trade(agent.best, features, 240, 300, position=0)
    score = pd.read_csv(tmp_path / "run/metrics.csv").validation_return[1]
    assert score == pytest.approx(np.log(market.equity(240, held)[-1] / 1000))
    tested = pd.read_csv(tmp_path / "run/backtest.csv").position[:150]
    assert tested.tolist() == mine.trade(agent.best, features, 300, 450, position=0).tolist()

    policy = mine.load_policy(tmp_path / "run")
    assert len({policy([*features[100], 0]) for _ in range(50)}) == 1
