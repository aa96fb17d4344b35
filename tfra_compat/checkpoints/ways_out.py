"""The end of each error about a table that cannot be one tensor: the commands that do the job."""

from __future__ import annotations

import shlex


def for_hashes(source: str) -> str:
    """`source` is a checkpoint or a model directory. It is empty if none is known."""
    return (
        f"{_to_static(source, 'weighted')}, in which the keys of each bucket share a row and any "
        f"other row is exact. {_exact_rows(source)}. {_AVERAGING}. Hashed tables lose their "
        "buckets by default, also under an L2 penalty and for out-of-vocabulary words. One that is "
        "always trained with `tfra-compat run --keep-buckets` can be read whole"
    )


def for_ids(source: str) -> str:
    return f"{_to_static(source, 'drop')}, without those ids. {_exact_rows(source)}. {_AVERAGING}"


def for_size(source: str) -> str:
    return _exact_rows(source)


_AVERAGING = "To average checkpoints, give `--to static` all of them"


def _to_static(source: str, rule: str) -> str:
    command = f"{_convert(source)} NEW_DIR --to static --merge {rule}"
    return f"For a script that needs one tensor, `{command}` writes an ordinary checkpoint"


def _exact_rows(source: str) -> str:
    return (
        f"`{_convert(source)} rows.npz --to npz` gives every key with its own row, and "
        f"`tfra-compat rows {_quoted(source)} --table NAME --ids FILE` the rows of your own ids, "
        "also for the projector"
    )


def _convert(source: str) -> str:
    return f"tfra-compat convert {_quoted(source)}"


def _quoted(source: str) -> str:
    return shlex.quote(source) if source else "MODEL_DIR"
