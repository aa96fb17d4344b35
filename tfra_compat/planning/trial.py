"""Watches the program's Sessions: records its first training steps, and cuts its loops short."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import tensorflow.compat.v1 as tf

from tfra_compat.patches import installation, look_ahead, rehearsal, report
from tfra_compat.patches.rehearsal import Proceed
from tfra_compat.patches.session import running
from tfra_compat.planning import conclusions, ending
from tfra_compat.planning.findings import Request
from tfra_compat.planning.growth import Gauge, Size
from tfra_compat.planning.recording import Feeds, Recording
from tfra_compat.planning.runs import Runs, Step

# A program that keeps asking to train for this long after its last step is stopped.
_PATIENCE_SECONDS = 20
_PROGRESS_SECONDS = 2
_REFUSED_TABLE = re.compile(r"tfra_compat: table '(.*?)'")


def say(message: str) -> None:
    print(f"tfra-compat plan: {message}", file=sys.stderr, flush=True)


class _Watched:
    """What the trial knows of one Session."""

    def __init__(self, graph: tf.Graph) -> None:
        self.runs = Runs(graph)
        self.set_up: dict[str, Feeds] = {}
        self.gauge: Gauge | None = None
        self.batches_read = 0
        self.last_results: dict[Step, list[Any]] = {}


class Trial:
    def __init__(self, request: Request) -> None:
        self._request = request
        # A step may wait for another thread's run, which fills a queue. So there are two.
        self._lock, self._training_lock = threading.Lock(), threading.RLock()
        self._sessions: weakref.WeakKeyDictionary[Any, _Watched] = weakref.WeakKeyDictionary()
        # An Estimator builds the same graphs again and again. One of each is enough.
        self._graphs: dict[tuple[str, int], tf.Graph] = {}
        self._recording: Recording | None = None
        self._sizes: dict[str, list[Size]] = collections.defaultdict(list)
        self._refused: set[str] = set()
        self._steps = self._refusals = 0
        self._deadline = self._last_progress_time = -float("inf")
        self._end_of_input: Exception | None = None
        # The process that ran the Sessions. A fork of it has nothing of its own to tell.
        self._process: int | None = None

    def start(self) -> None:
        rehearsal.apply(self._run, self._request.steps, self._refuses_training)

    def _run(
        self,
        session: Any,
        targets: list[tf.Operation],
        fetches: list[tf.Tensor],
        feeds: Feeds,
        proceed: Proceed,
    ) -> list[Any]:
        with self._lock:
            if session not in self._sessions:
                graph = session.graph
                self._sessions[session] = _Watched(graph)
                self._graphs.setdefault((look_ahead.mode_of(graph), graph.version), graph)
                self._process = self._process or os.getpid()
            watched = self._sessions[session]
            run = watched.runs.of(tuple(feeds), tuple(e.name for e in (*fetches, *targets)))
            for name in run.set_up:
                watched.set_up.pop(name, None)
                watched.set_up[name] = feeds
        with self._noting_refusals():
            if run.step:
                with self._training_lock:
                    return self._train(session, run.step, fetches, feeds, proceed)
            if run.evaluates:
                watched.batches_read += 1
                if watched.batches_read > self._request.steps and ending.is_expected():
                    watched.batches_read = 0
                    self._end_the_input()
            return proceed(fetches)

    @contextlib.contextmanager
    def _noting_refusals(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            self._refused.update(_REFUSED_TABLE.findall(error.message))
            raise

    def _train(
        self, session: Any, step: Step, fetches: list[tf.Tensor], feeds: Feeds, proceed: Proceed
    ) -> list[Any]:
        watched = self._sessions[session]
        if self._refuses_training():
            if ending.is_expected():
                self._end_the_input()
            # A loop of the program's own has to come to its end, so its steps are only skipped.
            if step not in watched.last_results:
                watched.last_results[step] = proceed(fetches)
            return list(watched.last_results[step])

        if self._recording is None:
            config = tf.ConfigProto() if session._config is None else session._config
            self._recording = Recording(session.graph, config, watched.set_up, self._request.folder)
            self._recording.record_start(lambda tensor: rehearsal.read(session, tensor))
        if self._recording.covers(step, feeds):
            results = proceed([*fetches, *map(session.graph.get_tensor_by_name, step.inputs)])
            results, inputs = results[: len(fetches)], results[len(fetches) :]
            self._recording.add(step, {**feeds, **dict(zip(step.inputs, inputs))})
            self._measure(session, watched)
        else:
            results = proceed(fetches)
        watched.last_results[step], watched.batches_read = list(results), 0
        self._count_a_step()
        return results

    def _refuses_training(self) -> bool:
        if self._steps < self._request.steps:
            return False
        self._refusals += 1
        # A whole evaluation may come after the first.
        if self._refusals <= 2:
            self._deadline = time.monotonic() + _PATIENCE_SECONDS
        elif time.monotonic() > self._deadline:
            self._stop_the_program()
        return True

    def _measure(self, session: Any, watched: _Watched) -> None:
        if lowered := running(session.graph):
            watched.gauge = watched.gauge or Gauge(lowered)
            for name, size in watched.gauge.read(session).items():
                self._sizes[name].append(size)

    def _count_a_step(self) -> None:
        self._steps += 1
        now = time.monotonic()
        if self._steps == self._request.steps or now - self._last_progress_time > _PROGRESS_SECONDS:
            self._last_progress_time = now
            say(f"step {self._steps:,} of {self._request.steps:,}")

    def _end_the_input(self) -> NoReturn:
        self._end_of_input = tf.errors.OutOfRangeError(None, None, "tfra-compat plan ends here")
        raise self._end_of_input

    def _stop_the_program(self) -> NoReturn:
        """No exception would do: the program may catch it, or be in a thread."""
        try:
            self.finish(was_stopped=True)
            sys.stdout.flush()
        finally:
            os._exit(0)

    def finish(self, was_stopped: bool = False) -> None:
        """Works out the findings, and saves them. TensorFlow is stock afterwards."""
        if self._process != os.getpid():
            return
        with self._training_lock, _without_log(), tf.Graph().as_default():
            self._process = None
            was_stopped |= getattr(sys, "last_value", False) is self._end_of_input
            options, records = installation.current_options(), report.seen_records()
            rehearsal.undo()
            installation.uninstall()
            seen = conclusions.Seen(
                options,
                records,
                list(self._graphs.values()),
                self._recording,
                self._sizes,
                self._refused,
            )
            for findings in conclusions.draw(seen, self._steps, was_stopped, say):
                findings.save(self._request.folder)


@contextlib.contextmanager
def _without_log() -> Iterator[None]:
    """The copies of the graph would repeat what the program has logged."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
