import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlparse

import pandas as pd
import pytest
from trainers import ROOT

import dqn_btc

DAY = 86_400_000
TIMES = [(int(time.time() * 1000) // DAY - i) * DAY for i in range(2300, -1, -1)]  # up to today's


def kline(t):
    volume = str(5 + t // DAY % 2)  # or each bar would be a copy of the last
    return [t, "10.0", "12.0", "9.0", "10.5", volume, t + DAY - 1, "50", 7, "2", "20", "0"]


class Binance(BaseHTTPRequestHandler):
    """The klines endpoint as Binance documents it. Each request takes the next of `faults`."""

    def do_GET(self):
        query = dict(parse_qsl(urlparse(self.path).query))
        self.server.asked += 1
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "hang":
            return threading.Event().wait(0.7)
        rows = [kline(t) for t in TIMES if t <= int(query["endTime"])][-int(query["limit"]) :]
        body = json.dumps({"hello": 1} if fault == "junk" else rows).encode()
        self.send_response(fault if isinstance(fault, int) else 200)
        self.send_header("Content-Length", str(len(body)))
        if fault == 429:
            self.send_header("Retry-After", "7")
        self.end_headers()
        self.wfile.write(body[:99] if fault else body)


@pytest.fixture
def binance(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Binance) as server:
        server.asked, server.faults, server.waits = 0, [], []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("BINANCE_API_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(dqn_btc.time, "sleep", server.waits.append)
        yield server
        server.shutdown()


def get(*flags):
    ((source, candles),) = dqn_btc.get_candles(dqn_btc.parse_args(["--seed=1", *flags])).items()
    return source if source == dqn_btc.SIMULATED else candles.index.as_unit("ms").asi8.tolist()


@pytest.mark.parametrize(
    ("fault", "wait"), [(429, 7), (503, 1), ("cut", 1), ("junk", 1), ("hang", 1)]
)
def test_a_passing_fault_is_tried_again(binance, monkeypatch, fault, wait):
    assert dqn_btc.TIMEOUT > 10
    monkeypatch.setattr(dqn_btc, "TIMEOUT", 0.5 if fault == "hang" else 15)
    binance.faults = [None, fault]
    assert get() == TIMES[:-1] and binance.waits[0] == wait


def test_a_stop_keeps_the_newest_bars_and_a_later_run_closes_the_hole(binance, capsys):
    start, end = (f"{pd.Timestamp(TIMES[i], unit='ms'):%F}" for i in (100, 700))
    assert get("--start", start, "--end", end) == TIMES[100:701] and binance.asked == 1
    binance.faults = [None, 418]
    with pytest.raises(dqn_btc.UsageError, match=r"broke off .*418"):
        get()
    binance.faults = [403]
    assert get() == TIMES[:701] + TIMES[1301:-1] and "403" in capsys.readouterr().err
    assert get() == TIMES[:-1]


def test_a_brief_outage_is_waited_out(binance):
    binance.faults = [None, 503, 503, 503, 503]
    assert get() == TIMES[:-1] and binance.waits == [1, 2, 4, 8]


def test_a_damaged_cache_is_named_and_a_huge_one_is_read(binance, tmp_path, capsys, monkeypatch):
    (home := tmp_path / "cache/onefile-rl").mkdir(parents=True)
    (home / "BTCUSDT-1d.csv").touch()
    assert get() == TIMES[:-1] and "BTCUSDT-1d.csv is damaged" in capsys.readouterr().err
    monkeypatch.setattr(dqn_btc, "MAX_BARS", 2000)
    assert get() == TIMES[-2001:-1]


def test_several_symbols_are_each_downloaded(binance):
    assets = dqn_btc.get_candles(dqn_btc.parse_args(["--symbol", "a", "b", "--symbol", "c"]))
    assert {name[0]: len(each) for name, each in assets.items()} == dict.fromkeys("ABC", 2300)


def test_the_caches_of_both_releases_serve_offline_and_are_not_fetched_again(binance, tmp_path):
    (home := tmp_path / "cache/onefile-rl").mkdir(parents=True)
    for name, times in {"csv": TIMES[:900], "20200101-000000.csv": TIMES[900:2000]}.items():
        index = pd.to_datetime(times, unit="ms", utc=True).rename("time")
        rows = pd.DataFrame([kline(t)[1:11] for t in times], index, dqn_btc.COLUMNS)
        rows.astype(float).to_csv(home / f"BTCUSDT-1d.{name}")
    binance.faults = [403]
    assert get() == TIMES[:2000]
    assert get() == TIMES[:-1] and binance.asked == 1 + 3  # the newest, the oldest, and none


def test_only_the_default_source_gives_way_to_a_simulated_one(binance, capsys):
    assert get("--smoke") == dqn_btc.SIMULATED and binance.asked == 0
    binance.faults = [451, 400]
    assert get() == dqn_btc.SIMULATED and "BINANCE_API_URL" in capsys.readouterr().err
    with pytest.raises(dqn_btc.UsageError, match="no --interval 10m"):
        get("--interval", "10m")
    with pytest.raises(dqn_btc.UsageError, match="no such candles of NOPE"):
        get("--symbol", "nope")
    with pytest.raises(dqn_btc.UsageError, match="past the limit"):
        get("--start", "2017", "--interval", "1s")


def test_a_cache_of_format_2_opens_offline(tmp_path):
    shutil.copytree(ROOT / "tests/stored_runs/v2_54cf093/cache", tmp_path / "cache")
    candles = dqn_btc.download("BTCUSDT", "1d", slice("2024-01", "2024-01"))
    assert candles.close.tolist() == [10.5] * 30
