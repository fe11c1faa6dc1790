import gzip
import itertools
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
ROWS = [[int(t.timestamp()) * 1000, *values] for t, *values in CANDLES.itertuples()]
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
    "chinese": lines(
        lambda t, o, h, low, c, v: f"{t:%Y-%m-%d},{o},{c},{h},{low},{v}",
        "日期,开盘,收盘,最高,最低,成交量",
    ),
    "chinese in gbk": lines(
        lambda t, o, h, low, c, v: (
            f"{t.year}/{t.month}/{t.day},'600000,测试,{c},{h},{low},{o},1,{v}"
        ),
        "日期,股票代码,名称,收盘价,最高价,最低价,开盘价,前收盘,成交量",
    ).encode("gbk"),
    "euros in cp1252": dated("%Y-%m-%d", ",", lambda x: f"\u20ac\u00a0{x}").encode("cp1252"),
    "utf-16 with no mark": PLAIN.encode("utf-16-le"),
    "a russian title": ("\u0426\u0435\u043d\u0430 \u0403\n" + PLAIN).encode("cp1251"),
    "json rows": json.dumps(ROWS),
    "json records": CANDLES.reset_index().to_json(orient="records", date_format="iso", indent=1),
    "json in gzip": gzip.compress(json.dumps(ROWS).encode()),
    "pandas' numbers for rows and columns": pd.DataFrame(ROWS).to_csv(),
    "spaces after the commas": pd.DataFrame(ROWS).to_csv().replace(",", ", "),
    "pandas' numbers for columns": pd.DataFrame(ROWS).to_csv(index=False),
    "unnamed times beside sentiment": CANDLES.assign(sentiment=1).rename_axis(None).to_csv(),
    "an adjusted close that adjusts nothing": CANDLES.assign(AdjClose=CANDLES.close).to_csv(),
    "a blank adjusted close": CANDLES.assign(AdjClose=None).to_csv(),
    "columns that only sound adjusted": CANDLES.assign(
        **dict.fromkeys(["SPY Adj Close", "split_adjusted", "adj_close_return"], 1)
    ).to_csv(),
    "a lagged close first": CANDLES.assign(close_1=7).iloc[:, ::-1].to_csv(),
    "only adjusted prices": CANDLES.add_prefix("Adj ").to_csv(),
    "gzip": gzip.compress(PLAIN.encode()),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_reads_to_the_same_candles(tmp_path, capsys, name):
    candles = read(tmp_path, EXPORTS[name])
    assert list(candles.index) == list(CANDLES.index)
    assert str(candles.index.tz) == "UTC"
    np.testing.assert_allclose(candles[CANDLES.columns], CANDLES)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "frame",
    [
        CANDLES,
        CANDLES.tz_convert("Asia/Tokyo").rename(columns=str.title).rename_axis(None),
        CANDLES.tz_localize(None).reset_index(),
        pd.concat({"X": CANDLES}, axis=1, names=["Ticker", "Price"]).swaplevel(axis=1),
        pd.DataFrame(ROWS)[::-1],
    ],
)
def test_a_data_frame_reads_like_a_file(frame):
    before = frame.copy()
    candles = load_candles(frame)
    assert list(candles.index) == list(CANDLES.index) and frame.equals(before)
    np.testing.assert_array_equal(candles, CANDLES)


@pytest.mark.parametrize("heading", ["Adj Close", "adjusted_close", "X.Adjusted", "X.adjClose"])
@pytest.mark.parametrize("after", [50, 98])  # a split, and a dividend
def test_holding_through_a_split_or_dividend_loses_nothing(tmp_path, capsys, heading, after):
    prices = zip([13, 14, 15, 18], [100, 100, after, after], strict=True)
    rows = [f"2024-03-{day},{after},{p},{1.01 * p},{0.99 * p},{p},1000" for day, p in prices]
    candles = read(tmp_path, "\n".join([f"Date,{heading},Open,High,Low,X.Close,Volume", *rows]))
    assert dqn_btc.Market(candles, "", 0, 0).equity(1, np.ones(3, int)) == pytest.approx([1000] * 3)
    np.testing.assert_allclose(candles, [[after, 1.01 * after, 0.99 * after, after, 1000]] * 4)
    assert capsys.readouterr().err == "Repairs: 2 bars scaled to their adjusted close\n"


def test_a_blank_adjusted_close_takes_its_neighbours_factor():
    candles = load_candles(CANDLES.assign(adj_close=CANDLES.close[5:30] / 2))
    np.testing.assert_allclose(candles.close, CANDLES.close / 2)


def test_an_adjustment_does_not_show_in_the_inputs():
    """Its size would tell the agent of splits to come."""
    plain = CANDLES.assign(quote_volume=CANDLES.volume * CANDLES.open)
    adjusted = load_candles(plain.assign(adj_close=plain.close / 4))
    np.testing.assert_allclose(*map(dqn_btc.make_features, [adjusted, plain]), atol=1e-12)


@pytest.mark.parametrize("noise", [0.03, 0.0002])
def test_unnamed_prices_in_any_other_order_are_refused(tmp_path, noise):
    candles = ar1_candles(30, 0, seed=2, noise=noise)
    for order in list(itertools.permutations(dqn_btc.PRICES))[1:]:
        with pytest.raises(UsageError, match="not in the order open, high, low, close"):
            read(tmp_path, candles[[*order, "volume"]].to_csv(header=False))
    assert len(read(tmp_path, candles[::-1].to_csv(header=False))) == 30


@pytest.mark.parametrize("nothing", ["NaN", "", "0"])
def test_bars_without_trades_may_be_most_of_a_file(tmp_path, capsys, nothing):
    rows = [f"{1325376000 + 60 * i}" + f",{nothing if i % 3 else 5}" * 5 for i in range(12)]
    assert len(read(tmp_path, "\n".join(["Timestamp,Open,High,Low,Close,Volume", *rows]))) == 4
    assert "8 bad rows dropped" in capsys.readouterr().err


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
    "'close' must hold numbers": dated("%Y-%m-%d", ",", lambda x: f"{x} kr"),
    "does not move with its close": CANDLES.assign(**{"Adj Close (SPY)": 400}).to_csv(),
    "is not text": b"PAR1\x15\x00" + bytes(range(256)),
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
