"""Dynamic hash embeddings for unmodified TensorFlow Estimator and TF1 programs.

Importing this package patches nothing, and does not import TensorFlow.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tfra_compat.options import Options as _Options
from tfra_compat.options import TableOptions

if TYPE_CHECKING:
    from tfra_compat.options import Patterns
    from tfra_compat.records import TableRecord
    from tfra_compat.table_view import TableView

__all__ = ["TableOptions", "explain", "install", "table", "uninstall"]


def install(
    include: Patterns = None,
    exclude: Patterns = None,
    strict: bool | str = False,
    keep_buckets: bool | None = None,
    lazy_adam: bool = False,
    regularize: str = "all",
    tables: Mapping[str, TableOptions] | None = None,
    incremental_saves: bool = False,
    fuse: bool = True,
) -> None:
    """Swaps embeddings for hash tables in every Session opened from now on.

    Call it before the graph is built. A second call replaces the options for later Sessions.

    Args:
      include: A regex, or several. Only variables whose names match are swapped.
      exclude: A regex, or several. Variables whose names match stay static.
      strict: Make it an error when a selected table has to stay static. "collision_free" also
        makes it one when the table's values may share rows.
      keep_buckets: The default for `TableOptions.keep_buckets`. None removes the buckets of
        string hashes only.
      lazy_adam: The default for `TableOptions.lazy_adam`.
      regularize: The default for `TableOptions.regularize`.
      tables: Options per table, by regex. The first that matches applies.
      incremental_saves: Write only the rows changed or removed since the last full save, which
        is kept in a folder beside the checkpoints.
      fuse: Merge the small ops around lookups and updates, and their messages between tasks.
        The numbers are the same either way.
    """
    options = _Options.create(**locals())
    from tfra_compat.patches import installation

    installation.install(options)


def uninstall() -> None:
    """Undoes `install`. Sessions that are already open keep their tables.

    A TensorFlow after 2.15 keeps the Estimator and the Keras 2 that `install` gave it.
    """
    from tfra_compat.patches import installation

    installation.uninstall()


def explain(graph: Any = None) -> list[TableRecord]:
    """One record per looked-up variable of `graph`, or of the default graph."""
    from tfra_compat.patches import installation

    return installation.explain(graph)


def table(variable: Any) -> TableView:
    """Graph ops on the rows of a swapped variable, partitioned or not.

    It also takes a list of all the partitions of one variable.
    """
    from tfra_compat.table_view import TableView

    return TableView(variable)


def __getattr__(name: str) -> Any:
    # For `import tfra_compat as tfra`. These import TensorFlow, so they wait until they are used.
    if name in ("dynamic_embedding", "embedding_variable"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
