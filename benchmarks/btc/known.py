"""dqn_btc.py on made-up markets, where the right answer is known.

python -m benchmarks.btc.known signal   # does it find an honest signal in a column?
python -m benchmarks.btc.known noise    # does it claim a win on random walks?
python -m benchmarks.btc.known leaks    # does it notice columns that know the future?
"""

import argparse
import importlib
import io
import json
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd

import dqn_btc
from rigs.btc_markets import heikin_ashi, leaks, planted, walk


def results_on(candles: pd.DataFrame, script: str, *flags: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        candles.to_csv(data := f"{folder}/data.csv")
        with redirect_stdout(io.StringIO()):
            importlib.import_module(script).main(["--data", data, "--run-dir", folder, *flags])
        return json.loads(Path(folder, "results.json").read_bytes())


def signal(seeds: range, script: str) -> None:
    rows = []
    for seed in seeds:
        candles = planted(3000, seed)
        results = results_on(candles, script, "--features", "mood", f"--seed={seed}")
        held = (candles.mood > 0).to_numpy(int)[1499:-1]
        equity = dqn_btc.Market(candles, "", 0.001, 0.0005).equity(1500, held)
        row = {"dqn": results["strategies"]["dqn"]["sharpe"], "won": results["beats_hold"]}
        row["rule"] = dqn_btc.measure(equity, held, 365)["sharpe"]
        rows.append(row | {"suspect": bool(results["suspect_inputs"])})
        print(seed, rows[-1], flush=True)
    print(pd.DataFrame(rows).mean())


def noise(seeds: range, script: str) -> None:
    wins = []
    for seed in seeds:
        results = results_on(walk(3000, seed, drift=0.002 * (-1) ** seed), script, f"--seed={seed}")
        wins.append(results["beats_hold"])
        print(seed, results["verdict"], flush=True)
    print(f"{np.sum(wins)} wins of {len(wins)}")


def noticed(seeds: range, script: str) -> None:
    """A suspect input or a refusal rules a win out whatever is learnt, so nothing is trained."""
    counts: Counter = Counter()
    for seed in seeds:
        hours = walk(2400, seed, bar="h")
        honest = {"honest: the price": hours.close, "honest: trend": hours.close.pct_change(20)}
        honest["honest: a new low"] = (hours.low == hours.low.rolling(5).min()).astype(int)
        columns = leaks(hours) | honest
        candles = dqn_btc.load_candles(hours.assign(**columns), list(columns))
        suspects = dqn_btc.Market(candles, "", 0, 0).suspects
        counts.update({name: int(name in suspects) for name in [*columns, "volume"]})
        try:
            dqn_btc.load_candles(heikin_ashi(hours).round(2))
        except dqn_btc.UsageError as error:
            counts["Heikin-Ashi"] += "Heikin-Ashi" in str(error)
    print(f"Of {len(seeds)} random walks:", pd.Series(counts).to_string(), sep="\n")


def main() -> None:
    checks = {"signal": signal, "noise": noise, "leaks": noticed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--script", default="dqn_btc", help="the module of a copy to train")
    args = parser.parse_args()
    checks[args.check](range(1, args.seeds + 1), args.script)


if __name__ == "__main__":
    main()
