"""Trains a legacy MovieLens model on stock TensorFlow, then goes on with and without the swap."""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path

from estimator_demos.movielens_demo import ratings, rows
from estimator_demos.movielens_demo.training import Job, Outcome, TrainingError

BUCKETS = 500
_SMALL_GAIN = 0.005  # Of AUC.


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--steps", type=int, default=15_000, help="in each of the three runs")
    parser.add_argument("--ratings", type=Path, help="a MovieLens ratings.csv to use instead")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, not {arguments.steps}")
    try:
        with tempfile.TemporaryDirectory(prefix="movielens-demo-") as folder:
            _compare(ratings.load(arguments.ratings), arguments.steps, Path(folder))
    except (ratings.RatingsError, TrainingError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _compare(data: list[ratings.Rating], steps: int, folder: Path) -> None:
    users, movies = len({each.user for each in data}), len({each.movie for each in data})
    print(
        f"{len(data):,} ratings of {movies:,} movies by {users:,} users.\n{ratings.CREDIT}\n\n"
        f"estimator_demos/movielens.py hashes users and movies into {BUCKETS} buckets each.\n"
        "That is kept small to stand in for a catalogue that has outgrown its table."
    )
    job = Job(*ratings.split(data, folder), buckets=BUCKETS, steps=steps)

    print("\n[1/3] python movielens.py", flush=True)
    before = job.run(folder / "static", swap=False)
    shutil.copytree(folder / "static", folder / "dynamic", ignore=shutil.ignore_patterns("events*"))

    print("\n[2/3] python movielens.py, going on from that model_dir", flush=True)
    stock = job.run(folder / "static", swap=False)
    print("\n[3/3] tfra-compat run movielens.py, going on from that same model_dir", flush=True)
    swapped = job.run(folder / "dynamic", swap=True)

    print("\nCounting the rows in the last checkpoint", flush=True)
    dynamic_rows = rows.count(job.flags(folder / "dynamic"))
    static_rows = dict.fromkeys(dynamic_rows, BUCKETS)
    _print_columns(
        {
            "first run": _figures(before, static_rows),
            "then stock": _figures(stock, static_rows),
            "then swapped": _figures(swapped, dynamic_rows),
        }
    )
    print(f"\n{textwrap.fill(conclusion(stock, swapped), 80)}")


def conclusion(stock: Outcome, swapped: Outcome) -> str:
    gain = swapped.auc - stock.auc
    how = "about as good" if abs(gain) < _SMALL_GAIN else "better" if gain > 0 else "worse"
    return (
        f"Result: with tfra-compat, the same unedited program is {how} at predicting which movies "
        f"a user will like. Its AUC is {swapped.auc:.3f}, against {stock.auc:.3f} on stock "
        "TensorFlow (0.5 is guessing, and 1 is perfect). Without the swap, all movies share "
        f"{BUCKETS} embedding rows, and so do all users. With it, each gets its own."
    )


def _figures(outcome: Outcome, rows_by_table: dict[str, int]) -> dict[str, str]:
    speed = outcome.steps_per_second
    return {
        "steps in all": f"{outcome.global_step:,}",
        "AUC on held-out ratings": f"{outcome.auc:.3f}",
        **{f"rows of {name}": f"{count:,}" for name, count in rows_by_table.items()},
        "peak process memory, MB": f"{outcome.peak_bytes / 1e6:,.0f}",
        "steps per second": "too few steps" if speed is None else f"{speed:,.0f}",
    }


def _print_columns(columns: dict[str, dict[str, str]]) -> None:
    print(f"\n{'':<26}" + "".join(f"{title:>15}" for title in columns))
    for label in next(iter(columns.values())):
        print(f"{label:<26}" + "".join(f"{column[label]:>15}" for column in columns.values()))


if __name__ == "__main__":
    main()
