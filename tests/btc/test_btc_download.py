import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, urlparse

import numpy as np
import pandas as pd
import pytest

import dqn_btc

DAY = 86_400_000
CACHE = "BTCUSDT-1d.csv"


class Binance(BaseHTTPRequestHandler):
    """The klines endpoint as Binance documents it. Each request takes the next of `faults`."""

    def do_GET(self):
        server = self.server
        query = {key: value[0] for key, value in parse_qs(urlparse(self.path).query).items()}
        server.ends.append(int(query["endTime"]))
        fault = server.faults.pop(0) if server.faults else None
        if query["symbol"] != "BTCUSDT":
            return self.reply(400, {"code": -1121, "msg": "Invalid symbol."})
        if fault == "hang":
            return server.released.wait(30)
        if isinstance(fault, int):
            return self.reply(fault, {})
        rows = [
            [t, "10.0", "12.0", "9.0", f"{10 + i / 1e4}", "5", t + DAY - 1, "50", 7, "2", "20", "0"]
            for i, t in enumerate(server.times)
            if t <= server.ends[-1]
        ][-int(query["limit"]) :]
        self.reply(200, {"hello": 1} if fault == "junk" else rows, cut=fault == "cut")

    def reply(self, status, content, cut=False):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After", "7")
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *args):
        pass


@pytest.fixture
def binance(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Binance) as server:
        today = int(time.time() * 1000) - DAY // 2  # this candle is unfinished
        server.times = [today - DAY * i for i in range(2300, -1, -1)]
        server.ends, server.faults, server.waits = [], [], []
        server.released = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("BINANCE_API_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(dqn_btc.time, "sleep", server.waits.append)
        yield server
        server.released.set()
        server.shutdown()


def get(*flags):
    return dqn_btc.get_candles(dqn_btc.parse_args(list(flags)), may_simulate=True)


def times(candles):
    return [round(t.timestamp() * 1000) for t in candles.index]


def day(ms):
    return time.strftime("%Y-%m-%d", time.gmtime(ms / 1000))


def cached(tmp_path):
    """The times in each file of the cache, none of which may have a hole."""
    files = {
        p.name: times(dqn_btc.load_candles(p)) for p in (tmp_path / "cache/onefile-rl").iterdir()
    }
    assert all(each == list(range(each[0], each[-1] + 1, DAY)) for each in files.values())
    return files


def released_cache(tmp_path, binance, count):
    """The oldest bars, as the first release stored them."""
    rows = [",".join(["time", *dqn_btc.COLUMNS])]
    for t in binance.times[:count]:
        when = pd.Timestamp(t, unit="ms", tz="UTC")
        rows.append(f"{when},10.0,12.0,9.0,10.0,5.0,{t + DAY - 1}.0,50.0,7.0,2.0,20.0")
    (tmp_path / "cache/onefile-rl").mkdir(parents=True)
    (tmp_path / "cache/onefile-rl" / CACHE).write_text("\n".join(rows))


def test_pages_backwards_and_drops_the_unfinished_candle(binance, tmp_path):
    candles, source = get()
    assert times(candles) == binance.times[:-1] == cached(tmp_path)[CACHE]
    assert binance.ends[1:] == [binance.times[i] - 1 for i in (1301, 301, 0)]
    assert candles.close.iloc[-1] == 10.2299 and len(candles.columns) == 10
    assert "Binance" in source


def test_what_is_cached_is_not_fetched_again(binance, tmp_path):
    released_cache(tmp_path, binance, 2200)
    assert times(get()[0]) == binance.times[:-1] == cached(tmp_path)[CACHE]
    assert binance.ends[1:] == [binance.times[0] - 1]


@pytest.mark.parametrize("stop", [418, KeyboardInterrupt])
def test_a_stop_short_of_an_old_cache_leaves_no_hole(binance, tmp_path, capsys, stop):
    released_cache(tmp_path, binance, 100)
    if stop == 418:
        binance.faults = [None, 418]
        assert times(get()[0]) == binance.times[1301:-1]
        assert f"starts {day(binance.times[1301])}" in capsys.readouterr().err
    else:
        page = dqn_btc.fetch_page("BTCUSDT", "1d", pd.Timestamp.now("UTC"))
        with (
            mock.patch.object(dqn_btc, "fetch_page", side_effect=[page, stop]),
            pytest.raises(stop),
        ):
            get()
    assert sorted(cached(tmp_path).values()) == [binance.times[:100], binance.times[1301:-1]]
    assert cached(tmp_path)[CACHE] == binance.times[:100]
    binance.faults = [403]
    assert times(get()[0]) == binance.times[1301:-1]  # offline, the newer of the two
    assert times(get()[0]) == binance.times[:-1]
    assert cached(tmp_path) == {CACHE: binance.times[:-1]}


@pytest.mark.parametrize("old_bars", [0, 100, 1100])
def test_at_the_limit_it_is_the_oldest_bars_that_go(
    binance, tmp_path, monkeypatch, capsys, old_bars
):
    monkeypatch.setattr(dqn_btc, "MAX_BARS", 1100)
    if old_bars:
        released_cache(tmp_path, binance, old_bars)
    everything = binance.times
    for finished in (everything[:-50], everything[:-1]):
        binance.times = finished
        assert times(get()[0]) == finished[-1100:]
        assert "the limit is 1,100 bars" in capsys.readouterr().err
        assert max(map(len, cached(tmp_path).values())) == 1100
    with pytest.raises(dqn_btc.UsageError, match="start later"):
        get("--start", "2017")


def test_dates_choose_what_is_fetched(binance, tmp_path):
    chosen = binance.times[1100:1900]
    assert times(get("--start", day(chosen[0]), "--end", day(chosen[-1]))[0]) == chosen
    assert len(binance.ends) == 1
    with pytest.raises(dqn_btc.UsageError, match="no candles for these dates"):
        get("--end", "2001")


def test_every_span_that_was_fetched_serves_offline(binance, tmp_path):
    binance.times = [binance.times[-1] - DAY * i for i in range(3500, -1, -1)]
    spans = [binance.times[first : first + 600] for first in (1600, 0, 2800)]
    for faults in ([], [403] * 9):
        binance.faults = faults
        for span in spans:
            assert times(get("--start", day(span[0]), "--end", day(span[-1]))[0]) == span
    assert len(cached(tmp_path)) == 3
    assert len(binance.ends) == 4 + 1  # a page each, and twice for what lies before the first bar


def test_any_requests_and_stops_give_the_newest_bars_and_no_hole(binance, tmp_path):
    rng, finished = np.random.default_rng(0), binance.times[:-1]
    for _ in range(12):
        first, last = np.sort(rng.integers(2300, size=2))
        binance.faults = [None] * rng.integers(1, 3) + [418]
        got = times(get("--start", day(finished[first]), "--end", day(finished[last]))[0])
        assert got == finished[first : last + 1][-len(got) :]
        assert len(got) >= min(last + 1 - first, 1000) and cached(tmp_path)


@pytest.mark.parametrize(("fault", "waits"), [(429, [7]), (503, [7]), ("cut", []), ("junk", [])])
def test_a_passing_fault_is_tried_again(binance, fault, waits):
    binance.faults = [None, fault]
    assert len(get()[0]) == 2300
    assert binance.waits == waits


@pytest.mark.parametrize("fault", [403, 418, 451, 429, "cut", "junk", "hang"])
def test_a_lasting_fault_leaves_the_cache_whole(binance, tmp_path, capsys, monkeypatch, fault):
    everything, binance.times = binance.times, binance.times[:700]
    last = get()[0].index[-1]
    (cache,) = (tmp_path / "cache/onefile-rl").iterdir()
    before = cache.read_bytes()
    binance.times, binance.faults, binance.ends = everything, [fault] * 9, []
    if fault == "hang":
        monkeypatch.setattr(dqn_btc, "TIMEOUT", 0.2)
    assert len(get()[0]) == 700
    assert cache.read_bytes() == before
    assert f"which ends {last:%Y-%m-%d}" in capsys.readouterr().err
    assert len(binance.ends) <= (3 if fault in (429, "cut", "junk") else 1)


def test_pages_before_a_refusal_are_kept(binance):
    binance.faults = [None, 418]
    assert times(get()[0]) == binance.times[-1000:-1]
    assert len(get()[0]) == 2300


def test_offline_with_no_cache_simulates_and_says_so(capsys):
    assert "SIMULATED" in get()[1]
    assert "SIMULATED" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--symbol", "BTCUSDT"], ["--data", "none.csv", "--smoke"]])
def test_an_explicit_source_never_falls_back(flags):
    with pytest.raises(dqn_btc.UsageError, match="cannot"):
        get(*flags)


def test_symbols(binance):
    with pytest.raises(dqn_btc.UsageError, match="does it list NOPE"):
        get("--symbol", "nope")
    with pytest.raises(dqn_btc.UsageError, match="letters and digits"):
        get("--symbol", "../x&limit=1")
    assert len(binance.ends) == 1


def test_smoke_asks_nothing_of_the_network(binance):
    assert "SIMULATED" in get("--smoke")[1]
    assert binance.ends == []
