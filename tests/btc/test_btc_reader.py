import gzip
import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from btc_synthetic import ar1_candles

import dqn_btc
from dqn_btc import UsageError, load_candles

CANDLES = (ar1_candles(40, 0, seed=1) * 10).round(2)


def lines(row, header=None, candles=CANDLES):
    """A file with this header, and `row(time, open, high, low, close, volume)` for each bar."""
    return "\n".join([header] * bool(header) + [row(*bar) for bar in candles.itertuples()]) + "\n"


def dated(pattern, separator=",", number=str):
    def row(time, *values):
        return separator.join([time.strftime(pattern), *map(number, values)])

    return lines(row, separator.join(["Date", "Open", "High", "Low", "Close", "Volume"]))


def stamped(stamp, header="time,open,high,low,close,volume", tail=""):
    return lines(lambda t, *v: ",".join(map(str, [stamp(int(t.timestamp())), *v])) + tail, header)


def german(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


def read(tmp_path, content):
    path = tmp_path / "candles.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_candles(path)


PLAIN = dated("%Y-%m-%d")
EXPORTS = {
    "plain": PLAIN,
    "utf-8 mark and CRLF": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "old Mac line ends": PLAIN.replace("\n", "\r"),
    "utf-16 with tabs": dated("%Y-%m-%d", "\t").encode("utf-16"),
    "cp1252 title": b"Pr\xe9s du march\xe9,,,\n\n" + PLAIN.encode(),
    "url above the headings": "https://example.org/data\n" + PLAIN,
    "excel's sep line": "sep=;\n" + dated("%Y-%m-%d", ";"),
    "padding and a footer": PLAIN.replace("\n", ",,\n") + ",,,,,,,\nExported by hand\n",
    "month first": dated("%m/%d/%Y"),
    "day first, short year": dated("%d/%m/%y %H:%M"),
    "twelve-hour clock": dated("%m/%d/%Y %I:%M:%S %p"),
    "month names": dated('"%b %d, %Y"'),
    "excel month names": dated("%d-%b-%y"),
    "compact dates": dated("%Y%m%d"),
    "compact times": dated("%Y%m%d%H%M"),
    "compact date and clock": dated("%Y%m%d,%H%M%S").replace("Date", "<DATE>,<TIME>"),
    "hour and half of the day": dated("%Y-%m-%d %I-%p"),
    "javascript": dated("%a %b %d %Y 02:00:00 GMT+0200 (EET)"),
    "prefixed headings": stamped(str, "window_start,X.Open,X.High,X.Low,X.Close,Volume X"),
    "row numbers first": stamped(lambda s: f"{s // 86_400 % 99},{s}", ",MTS,o,h,l,c,v"),
    "rupees": dated("%Y-%m-%d", ",", lambda x: f'"\u20b9{x:,.2f}"'),
    "zoned": dated("%Y-%m-%dT08:00:00+08:00"),
    "german": dated("%d.%m.%Y", ";", german),
    "quoted decimal commas": dated("%Y-%m-%d", ",", lambda x: f'"{german(x)}"'),
    "dollars": dated("%Y-%m-%d", ",", lambda x: f'"${x:,.2f}"'),
    "spaced thousands": dated("%Y-%m-%d", ";", lambda x: german(x).replace(".", "\u00a0")),
    "seconds": stamped(lambda s: s),
    "mixed epochs": stamped(lambda s: s * 1000 ** (s // 86_400 % 4)),
    "grouped epochs": stamped(lambda s: f'"{s * 1000:,}"'),
    "quote volume first": lines(
        lambda t, o, h, low, c, v: f"7,{v},{c},{low},{h},{o},{t}",
        "Volume USDT,Volume BTC,Close,Low,High,Open,",
    ),
    "spreadsheet days": stamped(lambda s: s / 86_400 + 25_569),
    "headless binance": stamped(lambda s: s * 10**6, None, ",1,2,3,4,5,0"),
    "headless kraken": stamped(lambda s: s, None, ",7"),
    "numbered headings": stamped(str, "timestamp,1. open,2. high,3. low,4. close (USD),Volume BTC"),
    "metatrader": dated("%Y.%m.%d,00:00").split("\n", 1)[1],
    "date and clock": dated("%Y-%m-%d,00:00").replace("Date", "<DATE>,<TIME>"),
    "price is the close": lines(
        lambda t, o, h, low, c, v: f"{t:%Y-%m-%d},{c},{o},{h},{low},{v / 1000:.5f}K,1%",
        "Date,Price,Open,High,Low,Vol.,Change %",
    ),
    "price is the date": lines(
        lambda t, o, h, low, c, v: f"{t:%Y-%m-%d},{c},{h},{low},{o},{v}",
        "Price,Close,High,Low,Open,Volume\nTicker,X,X,X,X,X\nDate,,,,,",
    ),
    "ruined epoch beside a date": lines(
        lambda t, *v: f"{t.timestamp() * 1000:.5E},{t:%Y-%m-%d}," + ",".join(map(str, v)),
        "Unix,Date,Open,High,Low,Close,Volume",
    ),
    "gzip": gzip.compress(PLAIN.encode()),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_reads_to_the_same_candles(tmp_path, capsys, name):
    candles = read(tmp_path, EXPORTS[name])
    assert list(candles.index) == list(CANDLES.index)
    assert str(candles.index.tz) == "UTC"
    np.testing.assert_allclose(candles[CANDLES.columns], CANDLES)
    assert capsys.readouterr().err == ""


def test_zip_with_a_macs_litter(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/._a.csv", "x")
        archive.writestr("a.csv", PLAIN)
    np.testing.assert_allclose(load_candles(tmp_path / "a.zip"), CANDLES)


def test_a_clock_column_keeps_the_hours(tmp_path):
    hourly = ar1_candles(30, 0, seed=1, bar="h")
    text = lines(
        lambda t, *v: f"{t:%Y-%m-%d,%H:%M}," + ",".join(map(str, v)), "Date,Time,O,H,L,C,V", hourly
    )
    assert list(read(tmp_path, text).index) == list(hourly.index)


def test_repairs_are_counted_in_one_line(tmp_path, capsys):
    header, *rows = PLAIN.splitlines()
    extra = [rows[0], "2014-01-01,0,1,1,1,5", "2014-01-02,null,null,null,null,", ",5,5,5,5,5"]
    candles = read(tmp_path, "\n".join([header, *rows[::-1], *extra, "2014-01-03,10,10,9,10.1,"]))
    np.testing.assert_allclose(candles[1:], CANDLES)
    assert candles.high.iloc[0] == 10.1
    assert capsys.readouterr().err == (
        "Repairs: 3 bad rows dropped, 1 repeated times dropped, 1 highs or lows widened, "
        "40 rows sorted\n"
    )


def test_a_bad_first_row_without_headings_is_counted(tmp_path, capsys):
    assert len(read(tmp_path, "1400000040,n/a,2,1,1,5\n" + stamped(str, None))) == 40
    assert "1 bad rows" in capsys.readouterr().err


def test_millions_without_decimals(tmp_path):
    text = dated("%Y-%m-%d", ",", lambda x: f'"{x * 1000:,.0f}"')
    np.testing.assert_allclose(read(tmp_path, text), CANDLES * 1000)


@pytest.mark.parametrize("tail", [",1.5", ",1,1"])
def test_unknown_columns_without_headings_are_not_guessed(tmp_path, tail):
    assert list(read(tmp_path, stamped(str, None, tail))) == list(CANDLES)


def test_a_last_line_cut_inside_its_close_is_dropped(tmp_path):
    cut = PLAIN[: PLAIN.rindex(",") - 5]
    np.testing.assert_allclose(read(tmp_path, cut), CANDLES[:-1])


def test_only_binance_columns_are_kept(tmp_path):
    header = "time,open,high,low,close,volume,Number of trades,PriceChange,K"
    candles = read(tmp_path, stamped(str, header, ",7,8,9"))
    assert list(candles) == [*CANDLES, "count"]
    assert (candles["count"] == 7).all()


REFUSED = {
    "day or the month": "\n".join(dated("%d/%m/%Y").splitlines()[:13]),
    "spreadsheet rounded": stamped(lambda s: f"{s * 1000:.5E}"),
    "rounded the times": stamped(lambda s: round(s * 1000, -7)),
    "share a time": dated("%Y-%m-01"),
    "cannot read times": dated("00:00.0"),
    "no open prices": "snapped_at,price,market_cap,total_volume\n2013-04-28,135.3,1,0\n",
    "no candles found": "",
    "rename its headings": stamped(str, "Fecha,Apertura,Alto,Bajo,Cierre,Volumen,Cambio", ",1"),
    "month first in 15/01": dated("%y/%m/%d"),
    "no bars": "time,open,high,low,close\n",
    "one symbol": "Price,Close,Close,High,High,Low,Low,Open,Open\n2020-01-01" + ",1" * 8,
    "check the headings": PLAIN.replace("High,Low", "Low,High"),
    "decimal mark": "time;open;high;low;close\n2020-01-01;1,234;1,236;1,231;1,235\n",
    "cannot be read": gzip.compress(PLAIN.encode())[:100],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_lost_or_ambiguous_is_refused_with_its_cause(tmp_path, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, REFUSED[cause])


@pytest.mark.parametrize("limit", ["MAX_BARS", "MAX_BYTES"])
def test_the_size_limits_hold_after_unpacking(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(dqn_btc, limit, {"MAX_BARS": 20, "MAX_BYTES": 1500}[limit])
    with pytest.raises(UsageError, match="past the limit"):
        read(tmp_path, gzip.compress(PLAIN.encode()))


def test_damaged_files_are_read_or_refused_and_never_crash(tmp_path):
    rng = np.random.default_rng(0)
    texts = [text.encode() for text in EXPORTS.values() if isinstance(text, str)]
    for text in texts * 2:
        damaged = np.frombuffer(text, np.uint8)[: rng.integers(1, len(text))].copy()
        damaged[rng.integers(len(damaged), size=5)] = rng.integers(256, size=5)
        try:
            candles = read(tmp_path, damaged.tobytes())
        except UsageError:
            continue
        assert candles.index.is_monotonic_increasing and candles.index.is_unique
        assert (candles.low > 0).all() and (candles.high >= candles.close).all()


def test_real_exports(real_data):
    for truth in json.loads((real_data / "candles/truth.json").read_text()):
        path = real_data / "candles" / truth["file"]
        if "coingecko" in path.name:
            with pytest.raises(UsageError, match="no open prices"):
                load_candles(path)
            continue
        candles = load_candles(path)
        most = truth["rows"] - truth["duplicate_times"] - truth["rows_nonpositive_price"]
        assert most - truth["rows_ohlc_inconsistent"] <= len(candles) <= most, path.name
        assert candles.index.diff().median().total_seconds() == truth["interval_s"]
        assert candles.index[-1].date() == pd.Timestamp(truth["last_date"]).date()
        assert candles.close.iloc[[0, -1]].tolist() == pytest.approx(
            [truth["first_close"], truth["last_close"]]
        )
        assert candles.volume.notna().mean() > 0.99
