"""Repeats the recorded steps on stock TensorFlow and swapped, and compares all that they compute.

Both start from one static checkpoint, and get the same batches and random numbers. After every few
steps, all variables and slots are compared. Training magnifies rounding, so a difference after
several steps proves nothing. Those steps are then taken again one by one, each from the same
checkpoint. Even one step can magnify rounding, as Adam does for a gradient near zero. So a
difference counts only if stock TensorFlow, with the last bits of its weights changed, stays much
closer to itself.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
import re
import statistics
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.options import Options, TableOptions
from tfra_compat.patches import installation
from tfra_compat.planning import what_if
from tfra_compat.planning.findings import DIFFERENT, NOT_COMPARED, SAME, Proof
from tfra_compat.planning.recording import Feeds, Recording, size_of
from tfra_compat.planning.replay import Replay, ReplayError, pinned_graph
from tfra_compat.planning.runs import Step

_STEPS_AT_A_TIME = 10
# As a share of a tensor's largest element. An output may be a sum over a whole table.
_TOLERANCE, _OUTPUT_TOLERANCE = 1e-4, 1e-3
_LAST_BIT = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
_NOISE_FACTOR = 10
# A sum that cancels often rounds to the same number, so one try would not show its noise.
_FEWEST_NUDGES, _MOST_NUDGES = 3, 30
# A large model is compared for fewer steps.
_MOST_BYTES_COMPARED = 2 * 10**10
_CHANGE_THE_MODEL = (
    "lazy_adam regularize negative_ids admit_after expire_after_steps max_rows".split()
)

_Batch = tuple[Step, Feeds]


def prove(
    recording: Recording, options: Options, tables: Collection[str], say: Callable[[str], None]
) -> Proof:
    """`tables` are those that the program swapped. The swap must not be installed."""
    obstacles = (recording.why_no_start, *(step.obstacle for step in recording.steps))
    if obstacle := next(filter(None, obstacles), "" if tables else "no table was swapped"):
        return Proof(NOT_COMPARED, obstacle)
    meta = pinned_graph(recording)
    installation.install(_with_buckets(options, tables))
    try:
        swapped = Replay(meta, recording)
        records = installation.explain(swapped.graph)
    finally:
        installation.uninstall()
    if static := sorted(set(tables) - {each.name for each in records if each.dynamic}):
        return Proof(NOT_COMPARED, f"a copy of the graph did not swap {', '.join(static)}")
    say("comparing with stock TensorFlow")
    stock = Replay(meta, recording)
    try:
        proof = _Comparison(stock, swapped, recording).run()
    finally:
        stock.close()
        swapped.close()
    detail = proof.detail + (_options_at_fault(options, tables) * (proof.verdict == DIFFERENT))
    return dataclasses.replace(proof, detail=detail, tables=len(tables))


def _with_buckets(options: Options, tables: Collection[str]) -> Options:
    options = what_if.for_all_tables(options, keep_buckets=True, strict=False)
    in_this_process = tuple(
        (key, dataclasses.replace(own, storage="memory") if own.storage.is_redis else own)
        for key, own in options.tables
    )
    include = tuple(re.compile(rf"\A{re.escape(name)}\Z") for name in tables)
    return dataclasses.replace(options, include=include, tables=in_this_process)


def _options_at_fault(options: Options, tables: Collection[str]) -> str:
    usual: TableOptions = Options().defaults
    used = [
        name
        for name in _CHANGE_THE_MODEL
        if any(getattr(options.for_table(each), name) != getattr(usual, name) for each in tables)
    ]
    return f". The model is meant to change under {' and '.join(used)}" if used else ""


class _Comparison:
    def __init__(self, stock: Replay, swapped: Replay, recording: Recording) -> None:
        self._stock, self._swapped, self._recording = stock, swapped, recording
        self._before, self._after = (os.path.join(recording.folder, e) for e in ("before", "after"))
        # Sums in 16 bits differ by a few of their last bits.
        bits = (_LAST_BIT.get(each.dtype.base_dtype.name, 0) for each in recording.variables)
        self._least_tolerance = 8 * max(bits)
        self._model_bytes = sum(map(size_of, recording.variables))
        self._bytes_compared = self._steps = self._repeated_steps = 0
        self._largest = 0.0
        # By name, the most that rounding alone has moved a tensor that differed.
        self._noise: dict[str, float] = {}

    def run(self) -> Proof:
        try:
            return self._run()
        except ReplayError as error:
            if error.side is self._swapped:
                return Proof(DIFFERENT, f"only the swapped model fails: {error}", self._steps)
            detail = f"stock TensorFlow fails: {error}"
            if not self._steps:
                return Proof(NOT_COMPARED, detail)
            return self._proof(SAME, f"After that, {detail}")

    def _run(self) -> Proof:
        stock, recording = self._stock, self._recording
        for variable, value in zip(recording.variables, recording.start_values()):
            stock.write(variable.op.name, value)
        stock.save(self._before)
        self._swapped.restore(self._before)
        batches = recording.batches()
        while self._bytes_compared < _MOST_BYTES_COMPARED:
            if not (window := list(itertools.islice(batches, _STEPS_AT_A_TIME))):
                break
            differences = self._take(window)
            if not self._too_large(differences):
                self._largest = max(self._largest, *differences.values())
                self._steps += len(window)
                stock.save(self._before)
            elif proof := self._take_one_by_one(window):
                return proof
        return self._proof(SAME, "")

    def _take(self, window: Sequence[_Batch]) -> dict[str, float]:
        """By name, the differences in the first step's outputs and in the variables after all."""
        sides, (first, feeds) = (self._stock, self._swapped), window[0]
        # In a run of their own, since within a step they may race with its updates.
        outputs = [side.run(first.outputs, feeds) for side in sides]
        differences = dict(zip(first.outputs, map(difference, *outputs)))
        for side, batch in itertools.product(sides, window):
            side.train(*batch)
        for name in self._stock.variables:
            differences[name] = difference(*(side.read(name) for side in sides))
        self._bytes_compared += self._model_bytes
        return differences

    def _too_large(self, differences: dict[str, float]) -> dict[str, float]:
        def tolerance(name: str) -> float:
            own = _TOLERANCE if name in self._stock.variables else _OUTPUT_TOLERANCE
            return max(own, self._least_tolerance)

        return {name: each for name, each in differences.items() if each > tolerance(name)}

    def _take_one_by_one(self, window: Sequence[_Batch]) -> Proof | None:
        """Returns a proof that they differ, or leaves them in the same state after the window."""
        self._stock.restore(self._before)
        self._swapped.restore(self._before)
        for batch in window:
            differences = self._take([batch])
            self._steps += 1
            self._repeated_steps += 1
            self._stock.save(self._after)
            if large := self._too_large(differences):
                if real := self._beyond_noise(large, batch):
                    name = max(real, key=real.__getitem__)
                    self._largest = real[name]
                    return self._proof(DIFFERENT, f"in '{name}'")
                self._stock.restore(self._after)
            others = (each for name, each in differences.items() if name not in large)
            self._largest = max([self._largest, *others])
            self._before, self._after = self._after, self._before
            self._swapped.restore(self._before)
        return None

    def _beyond_noise(self, differences: dict[str, float], batch: _Batch) -> dict[str, float]:
        """Leaves out those that stock TensorFlow's own rounding can explain."""
        (step, feeds), stock = batch, self._stock

        def unexplained() -> dict[str, float]:
            bound = {name: _NOISE_FACTOR * self._noise.get(name, 0) for name in differences}
            return {name: each for name, each in differences.items() if each > bound[name]}

        if step.draws is None or not unexplained():
            return unexplained()
        # Both draw once more, so that they go on drawing alike.
        draws, _ = (side.run(step.draws, feeds) for side in (stock, self._swapped))
        feeds = {**feeds, **dict(zip(step.draws, draws))}

        def take(names: Iterable[str], seed: int | None) -> dict[str, Any]:
            stock.restore(self._before)
            if seed is not None:
                _nudge(stock, np.random.default_rng(seed))
            outputs = dict(zip(step.outputs, stock.run(step.outputs, feeds)))
            stock.run(step.updates, feeds)
            return {name: outputs[name] if name in outputs else stock.read(name) for name in names}

        exact = take(unexplained(), None)
        affordable = _MOST_BYTES_COMPARED // 2 // max(self._model_bytes, 1)
        for seed in range(max(_FEWEST_NUDGES, min(affordable, _MOST_NUDGES))):
            for name, value in take(unexplained(), seed).items():
                if math.isfinite(noise := difference(exact[name], value)):
                    self._noise[name] = max(noise, self._noise.get(name, 0))
            if not unexplained():
                break
        return unexplained()

    def _proof(self, verdict: str, detail: str) -> Proof:
        notes = [detail]
        if verdict == SAME and self._noise:
            names = ", ".join(sorted(self._noise)[:3]) + ", ..." * (len(self._noise) > 3)
            notes.append(f"Not counted are the steps in which rounding alone moves {names} as far")
        if verdict == SAME and self._repeated_steps:
            notes.append(
                f"Rounding grew, so {self._repeated_steps} steps were compared one at a time"
            )
        return Proof(
            verdict,
            ". ".join(filter(None, notes)),
            self._steps,
            # JSON has no infinity.
            largest_difference=self._largest if math.isfinite(self._largest) else None,
            stock_seconds=statistics.median(self._stock.seconds),
            swapped_seconds=statistics.median(self._swapped.seconds),
        )


def _nudge(side: Replay, random: np.random.Generator) -> None:
    for name, variable in side.variables.items():
        bit = _LAST_BIT.get(variable.dtype.base_dtype.name)
        if bit and variable.shape.rank:
            value = side.read(name)
            steps = random.integers(-2, 3, value.shape, np.int8).astype(value.dtype)
            side.write(name, value + value * steps * value.dtype.type(bit))


def difference(stock: Any, swapped: Any) -> float:
    """The largest between two tensors, as a share of their largest finite element."""
    stock, swapped = np.asarray(stock), np.asarray(swapped)
    if stock.shape != swapped.shape:
        return math.inf
    if not tf.as_dtype(stock.dtype).is_floating:
        return 0.0 if np.array_equal(stock, swapped) else math.inf
    wide = np.promote_types(stock.dtype, np.float32)
    stock, swapped = stock.astype(wide, copy=False), swapped.astype(wide, copy=False)
    finite = np.isfinite(stock) & np.isfinite(swapped)
    if not finite.all():
        if not np.array_equal(stock[~finite], swapped[~finite], equal_nan=True):
            return math.inf
        stock, swapped = stock[finite], swapped[finite]
    gap = float(np.abs(stock - swapped).max(initial=0))
    return gap and gap / float(max(np.abs(stock).max(), np.abs(swapped).max()))
