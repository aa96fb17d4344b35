"""Makes the saves of TFRA's API as safe without `install()` as a swapped Session's are.

The checkpoint of TFRA that a job resumes from is kept, and a save replaces an older one in one
step. The graph stays as it is, because programs store it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import files, partitions
from tfra_compat.graph.walk import walk
from tfra_compat.internals import SessionInterface
from tfra_compat.lowering.uses.checkpoint_uses import CheckpointUse
from tfra_compat.patches import way_back
from tfra_compat.patches.session import running

_BeforeRun = Callable[[str, str], None]


def guard(saver: Any) -> None:
    """Takes a Saver that has been built. One that holds no table stays as it is."""
    if tf.executing_eagerly() or not saver.saver_def or "save" in vars(saver):
        return
    try:
        save = tf.get_default_graph().get_tensor_by_name(saver.saver_def.save_tensor_name)
    except (KeyError, ValueError):
        return
    earlier = walk([save.op], lambda op: [*(each.op for each in op.inputs), *op.control_inputs])
    writers = [op for op in earlier if op.type == "TfraCompatShardSave"]
    if tables := {name.decode(): False for op in writers for name in op.get_attr("names")}:
        path, watcher = [saver.saver_def.filename_tensor_name], way_back.WayBack()
        uses = {
            saver.saver_def.save_tensor_name: CheckpointUse(True, path, None, tables),
            saver.saver_def.restore_op_name: CheckpointUse(False, path, None, tables),
        }

        def before_run(op: str, prefix: str) -> None:
            watcher.before_run([(uses[op], prefix)] if op in uses else [])

        saver.save = functools.partial(_call, saver, before_run, saver.save)
        saver.restore = functools.partial(_call, saver, before_run, saver.restore)


def _call(
    saver: Any, before_run: _BeforeRun, method: Any, sess: Any, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(sess, SessionInterface) and not running(sess.graph):
        sess = _Guarded(sess, saver.saver_def, before_run)
    with way_back.rotating(saver):
        return method(sess, *args, **kwargs)


class _Guarded(SessionInterface):
    """Stands for a Session during one call of a Saver."""

    def __init__(self, session: Any, saver_def: Any, before_run: _BeforeRun) -> None:
        self._guarded, self._saver_def, self._before_run = session, saver_def, before_run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._guarded, name)

    @property
    def graph(self) -> tf.Graph:
        return self._guarded.graph

    def run(self, fetches: Any, feed_dict: Any = None, *args: Any, **kwargs: Any) -> Any:
        path = self._saver_def.filename_tensor_name
        if not isinstance(fetches, str) or path not in (feed_dict or ()):
            return self._guarded.run(fetches, feed_dict, *args, **kwargs)
        prefix = tf.compat.as_str(tf.compat.path_to_str(feed_dict[path]))
        self._before_run(fetches, prefix)
        if fetches != self._saver_def.save_tensor_name or not files.exists(prefix + ".index"):
            return self._guarded.run(fetches, feed_dict, *args, **kwargs)
        with partitions.replacing(prefix) as staged:
            self._guarded.run(fetches, {**feed_dict, path: staged}, *args, **kwargs)
        return prefix.encode()
