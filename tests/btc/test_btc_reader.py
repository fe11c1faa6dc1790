import gzip
import itertools
import json
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

import dqn_btc
from dqn_btc import PRICES, UsageError, load_candles
from rigs.btc_markets import heikin_ashi, rounded, walk

CANDLES = (walk(40, seed=1) * 10).round(2)
HEADER = "Date,Open,High,Low,Close,Volume"


def export(when="{t:%Y-%m-%d}", header=HEADER, row="{o},{h},{l},{c},{v}", number=str, mark=","):
    """The candles as text. `when` and `row` are templates, in which s is the epoch in seconds."""
    lines = [header.replace(",", mark)] if header else []
    for t, *values in CANDLES.itertuples():
        cells = dict(zip("ohlcv", map(number, values), strict=True))
        lines.append(f"{when},{row}".replace(",", mark).format(t=t, s=t.value // 10**9, **cells))
    return "\n".join(lines) + "\n"


def german(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


def read(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_candles(tmp_path / "a.csv")


PLAIN = export()
ROWS = [[t.value // 10**6, *values] for t, *values in CANDLES.itertuples()]
TIMES = ["%m/%d/%Y", "%d/%m/%y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%b %d %Y", "%d-%b-%y", "%Y%m%d"]
TIMES += ["%Y%m%d%H%M", "%a %b %d %Y 02:00:00 GMT+0200 (EET)", "%Y-%m-%dT08:00:00+08:00"]
TIMES += ["%d.%m.%Y 00:00:00.000 GMT+0300", "%Y-%m-%d 00:00:00+09:00"]  # local midnight
TIMES += ["%Y-%m-%d 23:59:59", "%Y-%m-%dT23:59:59.999Z", "%Y-%m-%d 23:59"]  # stamped at the close
EXPORTS = {pattern: export("{t:" + pattern + "}") for pattern in TIMES} | {
    "utf-8 mark and CRLF": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "old Mac line ends": PLAIN.replace("\n", "\r"),
    "utf-16 with tabs": export(mark="\t").encode("utf-16"),
    "titles": b"Closing pr\xe9s,,,,\n\nhttps://example.org\n" + PLAIN.encode(),
    "padding and a footer": PLAIN.replace("\n", ",,\n") + ",,,,,,,\nExported by hand\n",
    "date and clock": export("{t:%Y%m%d,%H%M%S}", "<DATE>,<TIME>,O,H,L,C,V"),
    "prefixed headings": export("{s}", "window_start,X.Open,X.High,X.Low,X.Close,Volume X"),
    "numbered headings": export("{s}", "timestamp,1. open,2. high,3. low,4. close (USD),5. volume"),
    "row numbers first": export("{t.day},{s}", ",MTS,o,h,l,c,v"),
    "german": export("{t:%d.%m.%Y}", number=german, mark=";"),
    "dollars": export(number=lambda x: f'"${x:,.2f}"'),
    "mixed epochs": export("{s}000").replace("000,", ",", 9),
    "quote volume first": export(
        header="Date,Volume USDT,Volume X,C,L,H,O", row="7,{v},{c},{l},{h},{o}"
    ),
    "headless binance": export("{s}000000", None, "{o},{h},{l},{c},{v},1,20,300,4000,5,0"),
    "headless metatrader": export("{t:%Y.%m.%d,%H:%M}", None),
    "price is the close": export(header="Date,Price,Open,High,Low,Vol.", row="{c},{o},{h},{l},{v}"),
    "price is the date": export(header="Price,Open,High,Low,Close,Volume\nTicker,X,X,X,X,X"),
    "ruined epoch beside a date": export("{s:.5E},{t}", "Unix," + HEADER),
    "india": export(header="TIMESTAMP,OPEN,HIGH,LOW,CLOSE,TOTTRDQTY"),
    "polish": export(header="Data,Otwarcie,Najwyzszy,Najnizszy,Zamkniecie,Wolumen"),
    "spanish": export(
        header="Fecha,Último,Apertura,Máximo,Mínimo,Vol.,% var.", row="{c},{o},{h},{l},{v},-1%"
    ),
    "chinese": export(header="日期,开盘,收盘,最高,最低,成交量", row="{o},{c},{h},{l},{v}").encode(
        "gbk"
    ),
    "json rows": json.dumps(ROWS),
    "json records": CANDLES.reset_index().to_json(orient="records", date_format="iso"),
    "pandas' numbers for rows and columns": pd.DataFrame(ROWS).to_csv(),
    "a ticker of six digits": export("{t:%Y-%m-%d},005930", "날짜,code,O,H,L,C,V"),
    "sorted as text": "\n".join([HEADER, *sorted(export("{t:%d.%m.%Y}").splitlines()[1:])]),
    "a blank adjusted close": CANDLES.assign(AdjClose=None).to_csv(),
    "columns that only sound adjusted": CANDLES.assign(SPY_adj_close=1, split_adjusted=2).to_csv(),
    "a lagged close first": CANDLES.assign(close_1=7).iloc[:, ::-1].to_csv(),
    "only adjusted prices": CANDLES.add_prefix("Adj ").to_csv(),
    "a negative column with no heading": export("{s}", None, "{o},{h},{l},{c},{v},-0.5"),
}


def assert_same(candles):
    assert list(candles.index) == list(CANDLES.index)
    np.testing.assert_allclose(candles[CANDLES.columns], CANDLES)


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_reads_to_the_same_candles(tmp_path, capsys, name):
    assert_same(read(tmp_path, EXPORTS[name]))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("kind", ["xlsx", "parquet", "feather", "csv.gz", "zip"])
def test_other_kinds_of_file(tmp_path, kind):
    writer = {"xlsx": "excel", "csv.gz": "csv", "zip": "csv"}.get(kind, kind)
    getattr(CANDLES.tz_localize(None).reset_index(), f"to_{writer}")(tmp_path / f"a.{kind}")
    assert_same(load_candles(tmp_path / f"a.{kind}"))


def test_a_zip_made_on_a_mac(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", PLAIN)
        archive.writestr("__MACOSX/._a.csv", "")
    assert_same(load_candles(tmp_path / "a.zip"))


def test_a_workbook_keeps_its_types_and_a_far_cell_takes_no_memory(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Prices"])
    book.active.append([*HEADER.split(","), "mood"])
    for i, (t, *values) in enumerate(CANDLES.tz_localize(None).itertuples()):
        book.active.append([t, *values, 1.234 if i else "2,5"])  # one cell is German text
    book.active["XFD20000"] = "a note"
    book.save(tmp_path / "a.xlsx")
    tracemalloc.start()
    candles = load_candles(tmp_path / "a.xlsx", ["mood"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same(candles)
    assert candles["feature:mood"].tolist() == [2.5] + [1.234] * 39 and peak < 2e7


def test_two_symbols_under_merged_headings_and_unworked_formulas_are_refused(tmp_path):
    days = CANDLES.tz_localize(None)
    both = pd.concat({"A": days, "B": 2 * days}, axis=1).swaplevel(axis=1).sort_index(axis=1)
    both.to_excel(tmp_path / "two.xlsx")
    with pytest.raises(UsageError, match="a file of its own"):
        load_candles(tmp_path / "two.xlsx")
    days.assign(mood="=A1").to_excel(tmp_path / "formula.xlsx")
    with pytest.raises(UsageError, match="mood must hold numbers"):
        load_candles(tmp_path / "formula.xlsx", ["mood"])


def test_years_of_dates_sorted_as_text(tmp_path):
    days = walk(800, seed=1)
    lines = days.to_csv(date_format="%d.%m.%Y", header=False).splitlines()
    assert list(read(tmp_path, "\n".join(sorted(lines))).index) == list(days.index)


@pytest.mark.parametrize("zeros", [10, 25])
def test_early_opens_of_zero_are_dropped(zeros):
    raw = CANDLES.assign(open=CANDLES.open * (np.arange(40) >= zeros))
    np.testing.assert_allclose(load_candles(raw), CANDLES[zeros:])


def test_data_frames():
    assert_same(load_candles(CANDLES.tz_convert("Asia/Tokyo").rename_axis(None)))
    assert_same(load_candles(pd.concat({"X": CANDLES}, axis=1).swaplevel(axis=1)))


def test_unnamed_prices_are_told_apart_in_any_order(tmp_path):
    for order in list(itertools.permutations(PRICES))[::3]:
        assert_same(read(tmp_path, CANDLES[[*order, "volume"]][::-1].to_csv(header=False)))


def test_a_clock_column_keeps_the_hours(tmp_path):
    hours = walk(30, seed=1, bar="h")
    text = hours.to_csv(date_format="%F_%R").replace("_", ",").replace("time", "Date,Time")
    assert list(read(tmp_path, text).index) == list(hours.index)


@pytest.mark.parametrize(
    "heading", ["Adj Close", "X.Adjusted", "Adj Close Adjusted for splits and dividends."]
)
def test_an_adjusted_close_undoes_a_split_and_hides_its_size(heading):
    plain = CANDLES.assign(quote_volume=CANDLES.volume * CANDLES.open)
    raw = plain.assign(**{heading: plain.close[3:]})  # a blank takes its neighbour's ratio
    raw.loc[:"2015-01-20", [*PRICES, "quote_volume"]] *= 4
    np.testing.assert_allclose(load_candles(raw.rename(columns={"close": "X.Close"})), plain)


@pytest.mark.parametrize("shares", [10, 1.5, 0.2])
def test_a_jump_is_a_split_or_a_true_move_as_the_user_says(shares):
    raw = CANDLES.copy()
    raw.loc[:"2015-01-20", PRICES] *= shares
    for wrong in ([], ["2015-01-21=3"]):
        with pytest.raises(UsageError, match=r"--split .*2015-01-21=N"):
            load_candles(raw.assign(adj_close=raw.close), splits=wrong)  # which adjusts nothing
    assert_same(load_candles(raw, splits=[f"2015-01-21={shares}"]))
    np.testing.assert_allclose(load_candles(raw, splits=["2015-01-21=1"]), raw)
    assert len(load_candles(raw, dates=slice("2015-01-21", None))) == 20


@pytest.mark.parametrize(
    ("prices", "by"), [(PRICES, 4.4), (["close", "high"], 3), (["open", "low"], 0.1)]
)
def test_a_bad_tick_is_dropped_and_counted(capsys, prices, by):
    raw = CANDLES.copy()
    raw.loc["2015-01-20", prices] *= by
    np.testing.assert_allclose(load_candles(raw), CANDLES.drop("2015-01-20"))
    assert capsys.readouterr().err == "Repairs: 1 bad rows dropped\n"


def test_a_bad_close_at_which_the_next_bar_opens_takes_both():
    raw = CANDLES.copy()
    raw.loc["2015-01-20", ["close", "high"]] *= 1.6
    raw.loc["2015-01-21", ["open", "high"]] *= 1.6
    np.testing.assert_allclose(load_candles(raw), CANDLES.drop(["2015-01-20", "2015-01-21"]))


WEEKDAYS = walk(600, seed=2, bar="B").round(2)
WEEK = WEEKDAYS.asfreq("D")


@pytest.mark.parametrize("volume", [WEEK.volume.ffill(), WEEK.volume.fillna(0), WEEK.volume])
def test_weekends_that_copy_friday_are_dropped(capsys, volume):
    filled = WEEK.ffill().assign(volume=volume)
    pd.testing.assert_frame_equal(load_candles(filled), load_candles(WEEKDAYS))
    assert capsys.readouterr().err == "Repairs: 240 copied bars dropped\n"


INTERPOLATED = {
    "linear": WEEK.interpolate().round(2),
    "cubic": WEEK.interpolate("cubic"),
    "the mean of the neighbours": (WEEK.ffill() + WEEK.bfill()) / 2,
    "closes alone": WEEK[PRICES].apply(lambda prices: prices.fillna(WEEK.close.interpolate())),
}


@pytest.mark.parametrize("kind", INTERPOLATED)
def test_weekends_that_were_interpolated_are_refused(kind):
    with pytest.raises(UsageError, match="interpolated"):
        load_candles(INTERPOLATED[kind])


@pytest.mark.parametrize("columns", [PRICES, [*PRICES, "volume"]])
def test_coarse_prices_that_repeat_by_chance_are_kept(columns):
    candles = rounded(2000, seed=1)[columns]
    assert (candles[PRICES].diff() == 0).all(axis=1).sum() > 100
    assert not dqn_btc.copied(candles).any()


@pytest.mark.parametrize("bars", [300, 30_000])
def test_a_pure_bounce_between_bid_and_ask_is_not_taken_for_interpolation(bars):
    opens, closes = 100 + np.random.default_rng(0).choice([0, 0.01], (2, bars))
    candles = walk(bars, seed=1, bar="h").assign(open=opens, close=closes, low=100, high=100.01)
    assert len(load_candles(candles)) == bars


def test_repairs_are_counted_in_one_line(tmp_path, capsys):
    header, *rows = PLAIN.splitlines()
    bad = [rows[0], "2014-01-01,0,1,1,1,5", "2014-01-02,null,null,null,null,", ",5,5,5,5,5"]
    narrow = "2014-12-31,9900,9950,9800,10000,"
    candles = read(tmp_path, "\n".join([header, *rows[::-1], *bad, narrow]))
    assert_same(candles[1:])
    assert candles.high.iloc[0] == 10000
    said = "Repairs: 3 bad rows dropped, 1 repeated times dropped, 1 highs or lows widened\n"
    assert capsys.readouterr().err == said


def test_features_as_sites_write_them():
    cells = ["4.96%", "\N{MINUS SIGN}0.5%", "-1,200.5", "", "#N/A", "-", "2K", "₹1,23,456", True]
    candles = load_candles(CANDLES[:9].assign(price=cells, other=1), ["price"])
    expected = [4.96, -0.5, -1200.5, *[np.nan] * 3, 2000, 123456, 1]
    np.testing.assert_array_equal(candles, CANDLES[:9].assign(price=expected))
    for words in ("bullish", "", ["1.5"] * 39 + ["(1.5)"]):
        with pytest.raises(UsageError, match="mood must hold numbers"):
            load_candles(CANDLES.assign(mood=words), ["mood"])


STAIRS = np.arange(100, 140)
REFUSED = {
    "wraps the bars": json.dumps({"ticker": "X", "results": ROWS}),
    "is the day first in 01/01": "\n".join(export("{t:%d/%m/%Y}").splitlines()[:13]),
    "is the day first in 15/01": export("{t:%y/%m/%d}"),
    "read times .*E": export("{s:.5E}"),
    "read times .*4200": export("4200{t.day}"),
    "share a time": export("{t:%Y-%m}-01"),
    "no open prices": "snapped_at,price,market_cap,total_volume\n2013-04-28,135.3,1,0\n",
    "no candles found": "",
    "no candles": HEADER,
    "which price is which": export(header="Data,A,B,D,E,F", row="{c},{h},{l},{c},{v}"),
    "unclear which": export(header="Data,A,B,D,E,F", row="{o},{h},{l},{c},{c}1"),
    "a file of its own": "Price,Close,Close,High,High,Low,Low,Open,Open\n2020-01-01" + ",1" * 8,
    "outside low and high": PLAIN.replace("High,Low", "Low,High"),
    "decimal mark": "time;open;high;low;close\n2020-01-01;1,234;1,236;1,231;1,235\n",
    "does not move with its close": CANDLES.assign(**{"Adj Close (SPY)": 400}).to_csv(),
    "below zero": (CANDLES - CANDLES.low.quantile(0.1)).to_csv(),
    "below zero, as adjusting": CANDLES.assign(adj_close=CANDLES.close - 10_000).to_csv(),
    "Renko": CANDLES.assign(open=STAIRS, high=STAIRS + 1, low=STAIRS, close=STAIRS + 1).to_csv(),
    "Heikin-Ashi": heikin_ashi(CANDLES).round(2).to_csv(),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_lost_or_ambiguous_is_refused_with_its_cause(tmp_path, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, REFUSED[cause])


@pytest.mark.parametrize(("limit", "size"), [("MAX_BARS", 20), ("MAX_BYTES", 1500)])
def test_the_limits_hold_for_packed_json(tmp_path, monkeypatch, limit, size):
    monkeypatch.setattr(dqn_btc, limit, size)
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps(ROWS).encode()))
    with pytest.raises(UsageError, match="past the limit"):
        load_candles(tmp_path / "a.json.gz")


def test_real_exports(real_data):
    for truth in json.loads((real_data / "candles/truth.json").read_text())[:-1]:  # not CoinGecko
        candles = load_candles(real_data / "candles" / truth["file"])
        most = truth["rows"] - truth["duplicate_times"] - truth["rows_nonpositive_price"]
        assert most - truth["rows_ohlc_inconsistent"] <= len(candles) <= most
        assert candles.index[-1].date() == pd.Timestamp(truth["last_date"]).date()
        assert candles.close.iloc[-1] == pytest.approx(truth["last_close"])
        assert candles.volume.notna().mean() > 0.99
        assert not dqn_btc.foretells(candles.volume, candles.close.pct_change())
        costs_more = candles.index[dqn_btc.least_slippage(candles) > 0.0005]
        assert (costs_more.year <= 2014).all()  # when one site's prices had ticks of up to 50%
