"""Makes every Session run the lowered graph, while it shows the user's.

TensorFlow resolves feeds and fetches by name, and lowering keeps names. The methods are set on the
instance, so that a Session keeps its tables after `uninstall`.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from tfra_compat.internals import BaseSession, c_api
from tfra_compat.options import Options
from tfra_compat.patches import by_value, detours, forking, report
from tfra_compat.patches.ledger import Set, Wrap, require
from tfra_compat.patches.lowered_graph import LoweredGraph, name_of
from tfra_compat.patches.private_graph import require_internals

OPENED_TOO_EARLY = "a Session was opened before install(), and swaps nothing. Call install() first"

_sessions: weakref.WeakKeyDictionary[Any, LoweredGraph] = weakref.WeakKeyDictionary()
_unswapped_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


class _Swap(NamedTuple):
    lowered: LoweredGraph
    copying: by_value.Copying


def patches(options: Callable[[], Options]) -> list[Wrap | Set]:
    require_internals()
    detours.require_internals()
    for name, (parameters, _) in _METHODS.items():
        require(BaseSession, name, ["self", *parameters])
    run_parameters = ["self", "handle", "target_list", "fetch_list", "feed_dict"]
    wrapper = functools.partial(_open, options)
    return [
        Wrap(BaseSession, "__init__", ["self", "target", "graph", "config"], wrapper),
        Wrap(BaseSession, "_do_run", run_parameters, _start_run),
        Wrap(BaseSession, "close", ["self"], _close),
    ]


def running(graph: tf.Graph) -> LoweredGraph | None:
    """The lowered graph of the newest open Session on `graph`."""
    found = (each for s, each in list(_sessions.items()) if s.graph is graph and not s._closed)
    return [None, *found][-1]


def runs_unswapped(graph: tf.Graph) -> bool:
    """Whether a Session from before `install` has run `graph` since, and is still open."""
    return any(each.graph is graph and not each._closed for each in list(_unswapped_sessions))


def _start_run(
    original: Callable[..., Any],
    session: Any,
    handle: Any,
    targets: list[Any],
    fetches: list[Any],
    feeds: dict[Any, Any],
    *rest: Any,
) -> Any:
    if lowered := _sessions.get(session):
        lowered.catch_up(feeds)
    else:
        _unswapped_sessions.add(session)
        report.warn_once(OPENED_TOO_EARLY, OPENED_TOO_EARLY)
    return original(session, handle, targets, fetches, feeds, *rest)


def _close(original: Callable[..., None], session: Any) -> None:
    original(session)
    if lowered := _sessions.get(session):
        lowered.folders.release()


def _open(
    options: Callable[[], Options],
    original: Callable[..., None],
    session: Any,
    target: str = "",
    graph: Any = None,
    config: Any = None,
) -> None:
    graph = tf.get_default_graph() if graph is None else graph
    if not isinstance(graph, tf.Graph):
        return original(session, target, graph, config)
    if forking.is_copy():
        # The threads of TensorFlow's pools were not copied.
        config = copy.deepcopy(config or tf.ConfigProto())
        config.inter_op_parallelism_threads = -1
    lowered = LoweredGraph(graph, options())
    original(session, target, lowered.private.graph, config)
    session._graph, lowered.detours.c_session = graph, session._session
    _sessions[session] = lowered
    # A strong reference would be a cycle, and the Session would outlive its last use.
    stock = {
        name: functools.partial(_call_weakly, weakref.WeakMethod(getattr(session, name)))
        for name in _METHODS
    }
    swap = _Swap(lowered, by_value.Copying(graph, lowered, stock["_extend_graph"]))
    for name, (_, wrapper) in _METHODS.items():
        setattr(session, name, functools.partial(wrapper, swap, stock[name]))


def _call_weakly(method: Callable[[], Any], *args: Any) -> Any:
    return method()(*args)


def _extend(swap: _Swap, stock: Callable[..., Any]) -> None:
    swap.lowered.catch_up()
    stock()


def _request(
    swap: _Swap,
    stock: Callable[..., Any],
    handle: Any,
    fetches: Any,
    feeds: Any,
    options: Any,
    *rest: Any,
) -> Any:
    # A partial run has a handle, and its fetches are fixed.
    if handle is None:
        feeds, options = swap.copying.request(fetches, feeds, options)
    return stock(handle, fetches, feeds, options, *rest)


def _run(
    swap: _Swap,
    stock: Callable[..., Any],
    options: Any,
    feeds: dict[Any, Any],
    fetches: list[Any],
    targets: list[Any],
    *rest: Any,
) -> Any:
    # A callable comes here directly.
    is_request = isinstance(options, by_value.Request)
    request = options if is_request else by_value.Request(options, {}, is_nested=False)

    def run(feeds: dict[Any, Any], fetches: list[Any]) -> Any:
        try:
            if not swap.lowered.detours.first_inside(map(name_of, feeds)):
                return stock(request.options, feeds, fetches, targets, *rest)
            named = {name_of(each): value for each, value in feeds.items()}
            wanted = list(map(name_of, fetches)), list(map(c_api.TF_OperationName, targets))
            return swap.lowered.detours.run(named, *wanted, request.options, *rest)
        except tf.errors.OpError as error:
            raise swap.lowered.way_back.with_advice(error) from None

    return swap.copying.run(request, feeds, fetches, targets, run)


def _run_partly(
    swap: _Swap,
    stock: Callable[..., Any],
    handle: Any,
    feeds: dict[Any, Any],
    fetches: list[Any],
) -> Any:
    swap.lowered.prepare_partial_run(feeds, fetches)
    return stock(handle, feeds, fetches)


def _make_callable(swap: _Swap, stock: Callable[..., Any], options: Any) -> Any:
    swap.lowered.catch_up()
    options = copy.deepcopy(options)
    more = swap.lowered.prepare_callable(options)
    if not more:
        return stock(options)
    options.feed.extend(map(str, more))
    made = stock(options)
    return lambda *values, **kwargs: made(*values, *more.values(), **kwargs)


_METHODS: dict[str, tuple[list[str], Callable[..., Any]]] = {
    "_extend_graph": ([], _extend),
    "_run": (["handle", "fetches", "feed_dict", "options"], _request),
    "_call_tf_sessionrun": (["options", "feed_dict", "fetch_list", "target_list"], _run),
    "_call_tf_sessionprun": (["handle", "feed_dict", "fetch_list"], _run_partly),
    "_make_callable_from_options": (["callable_options"], _make_callable),
}
