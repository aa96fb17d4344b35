"""Reaches a bank that a TensorFlow server holds, from any graph or from eager code.

It has a Session of its own, because the caller's may be local, or belong to another cluster.
"""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.knowledge_bank.config import Config
from tfra_compat.knowledge_bank.operations import Operation, make_table, restore

_ADDRESS = re.compile(r"(?:grpc://)?((?:[\w.-]+|\[[0-9A-Fa-f:.]+\]):\d{1,5})", re.ASCII)
_LOST = (tf.errors.UnavailableError, tf.errors.DeadlineExceededError, tf.errors.AbortedError)
# For a sign of life, when the call itself may take any time.
_PATIENCE_MS = 10_000
_NO_LIMIT_MS = 2**31 - 1

# For each target and bank, what told the server apart when this process last used the bank.
_incarnations: dict[tuple[str, str], set[int]] = {}


def target_of(address: str) -> str:
    match = _ADDRESS.fullmatch(address)
    if not match:
        # Without the address, which may hold a password.
        raise ValueError(
            "service_address must be '', a TensorFlow server's host:port, or a redis:// URL."
        )
    return f"grpc://{match[1]}"


class ServerClient:
    """`timeout_ms` is 0 for no limit."""

    def __init__(self, target: str, timeout_ms: int, name: str, config: Config) -> None:
        self._target, self._timeout_ms, self._name, self._config = target, timeout_ms, name, config
        self._lock = threading.Lock()
        self._graph = tf.Graph()
        with self._graph.as_default():
            self._table = make_table(name, config)
            self._size = self._table.size()
        self._calls: dict[Operation, tuple[list[tf.Tensor], list[tf.Tensor]]] = {}
        self._session: tf.Session | None = None
        self._checked_session: tf.Session | None = None

    def run(self, operation: Operation, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        with self._lock, self._graph.as_default():
            if operation not in self._calls:
                feeds = [tf.placeholder(each.dtype) for each in inputs]
                fetches = operation.build(self._table, self._config, *feeds)
                self._calls[operation] = feeds, list(fetches)

        def call(*values: Any) -> list[np.ndarray]:
            results = self._call(operation, values)
            types = [dtype.as_numpy_dtype for dtype in operation.results]
            return [np.asarray(*pair) for pair in zip(results, types)]

        if tf.executing_eagerly():
            results = call(*(each.numpy() for each in inputs))
            return [tf.constant(*pair) for pair in zip(results, operation.results)]
        return tf.numpy_function(call, inputs, list(operation.results))

    def _call(self, operation: Operation, values: Sequence[Any]) -> list[Any]:
        with self._lock:
            if self._session is None:
                self._session = self._connect(self._graph)
            session = self._session
        feeds, fetches = self._calls[operation]
        try:
            run = functools.partial(session.run, fetches, dict(zip(feeds, values)))
            incarnation = self._check_for_restart(session, is_restoring=operation is restore)
            results = run() if self._timeout_ms else self._while_the_server_lives(run)
            if incarnation:
                _incarnations[self._target, self._name] = incarnation
                self._checked_session = session
            return results
        except _LOST as error:
            self._abandon(session)
            limit = f" within {self._timeout_ms or _PATIENCE_MS} ms"
            cause = error.message.partition("\n")[0]
            message = f"The bank '{self._name}' at {self._target} did not answer{limit}: {cause}"
            raise type(error)(None, None, message) from None
        except tf.errors.NotFoundError as error:
            if "Op type not registered" not in error.message:
                raise
            self._abandon(session)
            message = f"The server at {self._target} must first import tfra_compat.knowledge_bank."
            raise tf.errors.NotFoundError(None, None, message) from None

    def _check_for_restart(self, session: tf.Session, is_restoring: bool) -> set[int] | None:
        """A Session ends with its server, so only a new one is checked, and gives a result."""
        if session is self._checked_session:
            return None
        now = {device.incarnation for device in session.list_devices()}
        has_restarted = _incarnations.get((self._target, self._name), now) != now
        # If it has rows, another job has restored it.
        if has_restarted and not is_restoring and not session.run(self._size):
            message = (
                f"The server at {self._target} has restarted, and the bank '{self._name}' has "
                "lost its rows. Call restore_knowledge_bank, or begin anew in a new process."
            )
            raise tf.errors.DataLossError(None, None, message)
        return now

    def _connect(self, graph: tf.Graph) -> tf.Session:
        config = tf.ConfigProto(operation_timeout_in_ms=self._timeout_ms or _PATIENCE_MS)
        return tf.Session(self._target, graph, config)

    def _while_the_server_lives(self, run: Callable[..., list[Any]]) -> list[Any]:
        """Without a limit, TensorFlow would also wait for ever for a server that is gone."""
        outcome: futures.Future[list[Any]] = futures.Future()

        def work() -> None:
            try:
                outcome.set_result(run(options=tf.RunOptions(timeout_in_ms=_NO_LIMIT_MS)))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        while not futures.wait([outcome], _PATIENCE_MS / 1000).done:
            probe = self._connect(tf.Graph())
            try:
                probe.list_devices()
            finally:
                _close_later(probe)
        return outcome.result()

    def _abandon(self, session: tf.Session) -> None:
        with self._lock:
            if self._session is not session:
                return
            self._session = None
        _close_later(session)


def _close_later(session: tf.Session) -> None:
    """Closing talks to the server, and would make the caller wait as long again."""

    def close() -> None:
        with contextlib.suppress(tf.errors.OpError):
            session.close()

    threading.Thread(target=close, daemon=True).start()
