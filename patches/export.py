"""Makes every SavedModelBuilder write stock ops only, and keeps freezing from losing keys.

Estimator's exporters and `simple_save` all end in the builder's `save`.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat import serving
from tfra_compat.checkpoints import files
from tfra_compat.graph import marks
from tfra_compat.internals import builder_impl, convert_to_constants
from tfra_compat.options import Options
from tfra_compat.patches.ledger import Set, Wrap
from tfra_compat.patches.session import running

# On a builder: how many of its meta graphs an earlier `save` rewrote.
_REWRITTEN = "_tfra_compat_rewritten"


def patches(options: Callable[[], Options]) -> list[Wrap | Set]:
    return [
        Wrap(builder_impl._SavedModelBuilder, "save", ["self"], functools.partial(_save, options)),
        Wrap(
            convert_to_constants,
            "convert_variables_to_constants_from_session_graph",
            ["session", "graph_def", "output_node_names"],
            functools.partial(_freeze, options),
        ),
    ]


def _save(
    options: Callable[[], Options],
    original: Callable[..., Any],
    builder: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    meta_graphs = builder._saved_model.meta_graphs
    folder = tf.compat.as_str_any(tf.compat.path_to_str(builder._export_dir))
    if hasattr(builder, _REWRITTEN):
        if getattr(builder, _REWRITTEN) != len(meta_graphs):
            raise serving.ExportError(
                "an earlier save() has used up this builder's tables. Start a new builder, and "
                "add every meta graph before saving"
            )
        return original(builder, *args, **kwargs)
    try:
        variables = os.path.join(folder, tf.saved_model.VARIABLES_DIRECTORY)
        if rewritten := serving.make_servable(meta_graphs, variables, options()):
            del meta_graphs[:]
            meta_graphs.extend(rewritten)
            setattr(builder, _REWRITTEN, len(rewritten))
    except BaseException:
        setattr(builder, _REWRITTEN, None)
        _discard(folder)
        raise
    return original(builder, *args, **kwargs)


def _discard(folder: str) -> None:
    """Removes what the builder wrote, and the folder unless the user has put files in it."""
    for part in (tf.saved_model.VARIABLES_DIRECTORY, tf.saved_model.ASSETS_DIRECTORY):
        files.clean_up(os.path.join(folder, part))
    files.remove_if_empty(folder)


def _freeze(
    options: Callable[[], Options],
    original: Callable[..., Any],
    session: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Freezing reads each table's declared rows, which fails if that would drop a key."""
    try:
        frozen = original(session, *args, **kwargs)
    except tf.errors.InvalidArgumentError as error:
        lost = re.search(
            r"tfra_compat: (.*whole would drop [^.]*)\..*?export\(\)(.*)", error.message
        )
        if not lost:
            raise
        raise _unfreezable(lost[1], lost[2]) from None
    # The frozen graph is the user's own, in which a safe lookup still drops negative ids.
    lowered = running(session.graph)
    if lowered and any(marks.DROPS_NEGATIVE_IDS in node.attr for node in frozen.node):
        names = {node.name.removesuffix("/part_0") for node in frozen.node}
        for name in names.intersection(each.name for each in lowered.explain() if each.dynamic):
            if options().for_table(name).negative_ids:
                raise _unfreezable(f"table '{name}': its negative ids would be dropped")
    return frozen


def _unfreezable(cause: str, advice: str = "") -> serving.ExportError:
    return serving.ExportError(
        f"this Session cannot be frozen: {cause}. Write a SavedModel, and freeze that{advice}"
    )
