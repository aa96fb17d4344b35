"""For `tfra-compat plan`: shows every run to a watcher, and has a whole job run in one process.

The job also trains where its checkpoint has reached its last step, and keeps Redis's tables in
memory. These patches go on top of those of `install`, and are undone before them.
"""

from __future__ import annotations

import copy
import functools
import inspect
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import tensorflow.compat.v1 as tf

from tfra_compat import storage_location
from tfra_compat.internals import ESTIMATOR_MODULE, BaseSession, c_api_util
from tfra_compat.patches import forking, installation, ledger
from tfra_compat.patches.ledger import OnImport, Wrap
from tfra_compat.patches.private_graph import PrivateGraph

# Carries out a run, with these fetches in place of its own.
Proceed = Callable[[list[tf.Tensor]], list[Any]]
# Takes a Session, and a run's targets, fetches and feeds by name. Returns the fetched values.
Watcher = Callable[
    [Any, list[tf.Operation], list[tf.Tensor], Mapping[str, Any], Proceed], list[Any]
]

_GROUP = "rehearsal"
_TRAINING_MODULE = ESTIMATOR_MODULE.removesuffix("estimator") + "training"
_TASK = re.compile(r"/(job|replica|task):[^/]*")


def apply(watcher: Watcher, steps: int, refuses_training: Callable[[], bool]) -> None:
    run_parameters = ["self", "handle", "target_list", "fetch_list", "feed_dict"]
    stop_later = functools.partial(_stop_later, steps)
    patches: list[ledger.Patch] = [
        Wrap(BaseSession, "__init__", ["self", "target", "graph", "config"], _open_here),
        Wrap(BaseSession, "_do_run", run_parameters, functools.partial(_show, watcher)),
        Wrap(BaseSession, "make_callable", ["self", "fetches", "feed_list"], _make_callable),
        Wrap(tf.Graph, "_apply_device_functions", ["self", "op"], _place_here),
        Wrap(tf.train.Server, "join", ["self"], _refuse_to_serve),
        Wrap(tf.train.Saver, "save", ["self", "sess", "save_path"], _save_here),
        Wrap(tf.train.StopAtStepHook, "after_create_session", ["self", "session"], stop_later),
        Wrap(PrivateGraph, "extend", ["self", "news"], _keep_rows_here),
        OnImport("tfra_compat.explicit.table", _of_explicit_tables),
        OnImport(_TRAINING_MODULE, functools.partial(_of_estimator, _Epochs(refuses_training))),
        OnImport("tf_slim.learning", _of_slim),
    ]

    def beneath(original: Callable[..., None], *args: Any) -> None:
        """The program may turn the swap off and on itself."""
        undo()
        try:
            original(*args)
        finally:
            ledger.apply(_GROUP, patches)

    patches += [Wrap(installation, name, [], beneath) for name in ("install", "uninstall")]
    ledger.apply(_GROUP, patches)


def undo() -> None:
    ledger.undo(_GROUP)


def read(session: Any, tensor: tf.Tensor) -> Any:
    """Fetches it behind the watcher's back."""
    unwatched = BaseSession._do_run.__wrapped__
    return unwatched(session, None, [], [tensor], {}, None, None)[0]


# Runs


def _show(
    watcher: Watcher,
    original: Callable[..., Any],
    session: Any,
    handle: Any,
    targets: list[tf.Operation],
    fetches: list[tf.Tensor],
    feeds: dict[Any, Any],
    *rest: Any,
) -> Any:
    def proceed(wanted: list[tf.Tensor]) -> Any:
        return original(session, handle, targets, wanted, feeds, *rest)

    if handle is not None or forking.is_copy():
        return proceed(fetches)
    named = {tensor.deref().name: value for tensor, value in feeds.items()}
    return watcher(session, targets, fetches, named, proceed)


def _make_callable(
    original: Callable[..., Any],
    session: Any,
    fetches: Any,
    feed_list: Any = None,
    accept_options: bool = False,
) -> Callable[..., Any]:
    """A callable would not pass through `run`."""
    return lambda *values, **more: session.run(fetches, dict(zip(feed_list or (), values)), **more)


def _make_callable_from_options(session: Any, stock: Callable[..., Any], options: Any) -> Any:
    """Keras trains through these."""
    if options.tensor_connection:
        return stock(options)
    find = session.graph.as_graph_element
    targets, fetches = list(map(find, options.target)), list(map(find, options.fetch))
    fed = [find(name).ref() for name in options.feed]
    run_options = options.run_options.SerializeToString()

    # Not by `run`, which checks the shapes of feeds. Keras relies on a callable not doing so.
    def call(*values: Any, **_: Any) -> Any:
        with c_api_util.tf_buffer(run_options) as buffer:
            return session._do_run(None, targets, fetches, dict(zip(fed, values)), buffer, None)

    return call


# One process


def _open_here(
    original: Callable[..., None],
    session: Any,
    target: str = "",
    graph: Any = None,
    config: Any = None,
) -> None:
    if isinstance(config, tf.ConfigProto):
        config = copy.deepcopy(config)
        config.ClearField("device_filters")
        config.ClearField("cluster_def")
    original(session, "", graph, config)
    stock, weak = session._make_callable_from_options, weakref.proxy(session)
    session._make_callable_from_options = functools.partial(
        _make_callable_from_options, weak, stock
    )


def _place_here(original: Callable[..., None], graph: tf.Graph, op: tf.Operation) -> None:
    original(graph, op)
    if _TASK.search(op.device):
        op._set_device(_TASK.sub("", op.device))


def _refuse_to_serve(original: Callable[..., Any], server: Any) -> NoReturn:
    raise ValueError("tfra-compat plan needs no server. Give the program its chief's arguments")


def _run_whole_job(original: Callable[..., Any], executor: Any) -> Any:
    """The chief also evaluates and exports. A program may start other tasks, which have no work."""
    return executor.run_local() if executor._estimator.config.is_chief else None


# Files and Redis


def _require_local(path: Any) -> None:
    """The sandbox cannot take back what is written to a server."""
    path = tf.compat.as_str_any(tf.compat.path_to_str(path))
    if re.match(r"(?!file:|ram:)[\w.]+://", path):
        raise ValueError(
            f"tfra-compat plan would really write to {path}. Copy the model to a folder on this "
            "machine, and give the program that"
        )


def _save_here(
    original: Callable[..., Any], saver: Any, sess: Any, save_path: Any, *args: Any, **kwargs: Any
) -> Any:
    _require_local(save_path)
    return original(saver, sess, save_path, *args, **kwargs)


def _make_estimator(original: Callable[..., None], estimator: Any, *args: Any, **kw: Any) -> None:
    original(estimator, *args, **kw)
    _require_local(estimator.model_dir)


def _keep_rows_here(original: Callable[..., None], private: Any, news: tf.GraphDef) -> None:
    """Only now, so that a table is decided and exported as it would be in Redis."""
    for node in news.node:
        if node.op == "TfraCompatColumn" and node.attr["storage"].s.startswith(b"redis"):
            node.attr["storage"].s = b"memory"
    original(private, news)


def _of_explicit_tables(module: Any) -> list[Wrap]:
    def in_memory(original: Callable[..., Any], storage: str) -> Any:
        return original("memory" if storage_location.parse(storage).is_redis else storage)

    return [Wrap(module, "location_of", ["storage"], in_memory)]


# The last step. The watcher ends the training, so a job that resumes needs no limit of its own.


def _stop_later(
    steps: int, original: Callable[..., Any], hook: Any, session: Any, coord: Any
) -> None:
    if hook._num_steps is None and (first := session.run(hook._global_step_tensor)):
        hook._last_step = max(hook._last_step, first + steps)
    original(hook, session, coord)


def _without_limit(
    limit: str,
    folder_of: Callable[[dict[str, Any]], Any],
    original: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    folder = folder_of(call.arguments)
    _require_local(folder or "")
    if folder and tf.train.latest_checkpoint(folder):
        call.arguments.pop(limit, None)
    return original(*call.args, **call.kwargs)


class _Epochs:
    """Hurries a loop of `train` and `evaluate` to the export after it, once training is over."""

    def __init__(self, refuses_training: Callable[[], bool]) -> None:
        self._refuses_training = refuses_training
        # By model directory.
        self._trained: set[str] = set()
        self._skipped: set[str] = set()
        self._metrics: dict[tuple[str, str | None], Any] = {}

    def train(self, original: Callable[..., Any], estimator: Any, *args: Any, **kwargs: Any) -> Any:
        folder = estimator.model_dir
        # `train_and_evaluate` gets its result from a listener.
        is_another_epoch = folder in self._trained and not kwargs.get("saving_listeners")
        if is_another_epoch and self._refuses_training():
            self._skipped.add(folder)
            return estimator
        self._trained.add(folder)
        return _without_limit("max_steps", lambda _: folder, original, estimator, *args, **kwargs)

    def evaluate(self, original: Callable[..., Any], estimator: Any, *args: Any, **kw: Any) -> Any:
        key = estimator.model_dir, kw.get("name")
        if key[0] not in self._skipped or key not in self._metrics:
            self._metrics[key] = original(estimator, *args, **kw)
        return copy.copy(self._metrics[key])


def _of_estimator(epochs: _Epochs, module: Any) -> list[Wrap]:
    def export_as_final(original: Callable[..., Any], evaluator: Any, result: Any, _: bool) -> Any:
        return original(evaluator, result, True)

    estimator, executor = module.estimator_lib.Estimator, module._TrainingExecutor
    return [
        Wrap(estimator, "__init__", ["self"], _make_estimator),
        Wrap(estimator, "train", ["self", "input_fn", "hooks", "steps", "max_steps"], epochs.train),
        Wrap(estimator, "evaluate", ["self"], epochs.evaluate),
        Wrap(executor, "run", ["self"], _run_whole_job),
        Wrap(executor._Evaluator, "_export_eval_result", ["self", "eval_result"], export_as_final),
    ]


def _of_slim(module: Any) -> list[Wrap]:
    train = functools.partial(_without_limit, "number_of_steps", lambda given: given["logdir"])
    return [Wrap(module, "train", ["train_op", "logdir"], train)]
