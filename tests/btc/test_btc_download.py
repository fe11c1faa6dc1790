import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlparse

import pytest

import dqn_btc

DAY = 86_400_000


class Binance(BaseHTTPRequestHandler):
    """The klines endpoint as Binance documents it. Each request takes the next of `faults`."""

    def do_GET(self):
        server = self.server
        query = {key: value[0] for key, value in parse_qs(urlparse(self.path).query).items()}
        server.starts.append(int(query["startTime"]))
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
            if t >= server.starts[-1]
        ][: int(query["limit"])]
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
        server.starts, server.faults, server.waits = [], [], []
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


def test_pages_and_drops_the_unfinished_candle(binance):
    candles, source = get()
    assert [round(t.timestamp() * 1000) for t in candles.index] == binance.times[:-1]
    assert binance.starts[:3] == [0, binance.times[999] + 1, binance.times[1999] + 1]
    assert candles.close.iloc[-1] == 10.2299 and len(candles.columns) == 10
    assert "Binance" in source


def test_tops_up_from_where_the_cache_ends(binance):
    everything, binance.times = binance.times, binance.times[:700]
    get()
    binance.times, binance.starts = everything, []
    assert len(get()[0]) == 2300
    assert binance.starts[0] == everything[699] + 1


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
    binance.times, binance.faults, binance.starts = everything, [fault] * 9, []
    if fault == "hang":
        monkeypatch.setattr(dqn_btc, "TIMEOUT", 0.2)
    assert len(get()[0]) == 700
    assert cache.read_bytes() == before
    assert f"which ends {last:%Y-%m-%d}" in capsys.readouterr().err
    assert len(binance.starts) <= (3 if fault in (429, "cut", "junk") else 1)


def test_pages_before_a_refusal_are_kept(binance):
    binance.faults = [None, 418]
    assert len(get()[0]) == 1000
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
    assert len(binance.starts) == 1


def test_smoke_asks_nothing_of_the_network(binance):
    assert "SIMULATED" in get("--smoke")[1]
    assert binance.starts == []
