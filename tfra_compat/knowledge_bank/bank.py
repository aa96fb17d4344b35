"""Finds the bank behind a name and an address, and runs operations on its table."""

from __future__ import annotations

import dataclasses
import numbers
import threading
from collections.abc import Sequence

import tensorflow.compat.v1 as tf

from tfra_compat import storage_location
from tfra_compat.explicit import Table
from tfra_compat.knowledge_bank.config import Config
from tfra_compat.knowledge_bank.operations import Operation, make_table
from tfra_compat.knowledge_bank.server import ServerClient, target_of

_TABLES = ("tfra_compat", "knowledge banks")

_lock = threading.RLock()
_banks: dict[tuple[str, str | None, str, int], Bank] = {}
_configs: dict[tuple[str, str], Config] = {}


class Bank:
    def __init__(self, name: str, config: Config, address: str, timeout_ms: int) -> None:
        self.name, self.config = name, config
        self._storage, self._client = "memory", None
        self._eager_table: Table | None = None
        if isinstance(address, storage_location.StorageLocation):
            timed = timeout_ms > 0
            self._storage = address.with_setting("timeout_ms", timeout_ms) if timed else address
        elif address:
            self._client = ServerClient(address, timeout_ms, name, config)

    def run(self, operation: Operation, *inputs: tf.Tensor) -> Sequence[tf.Tensor]:
        if self._client:
            return self._client.run(operation, inputs)
        return operation.build(self._table(), self.config, *inputs)

    def _table(self) -> Table:
        """All graphs and Sessions of the process reach the same rows, each by its own handle."""
        with _lock, tf.init_scope():
            if tf.executing_eagerly():
                self._eager_table = self._eager_table or self._new_table()
                return self._eager_table
            tables = tf.get_collection_ref((*_TABLES, self))
            if not tables:
                tables.append(self._new_table())
            return tables[0]

    def _new_table(self) -> Table:
        return make_table(self.name, self.config, self._storage)


def open_bank(config: Config, var_name: str, service_address: str, timeout_ms: int) -> Bank:
    if not isinstance(config, Config):
        raise TypeError(f"config must be a knowledge_bank.Config, not {type(config).__name__}.")
    if not isinstance(var_name, str) or not var_name:
        raise ValueError(f"var_name must be a string that is not empty, not {var_name!r}.")
    if not isinstance(timeout_ms, numbers.Integral) or not (0 < abs(int(timeout_ms)) < 10**9):
        raise ValueError(
            f"timeout_ms must be a positive integer below 10^9, or -1 for none, not {timeout_ms!r}."
        )
    address = _address(service_address)
    with _lock:
        known = _configs.setdefault((address, var_name), config)
        if known != config:
            raise ValueError(
                f"The bank '{var_name}' is already in use with another config: "
                f"{_differences(known, config)}. Use one config for each var_name."
            )
        limit = max(timeout_ms, 0) if address else 0
        key = (address, getattr(address, "password", None), var_name, limit)
        if key not in _banks:
            _banks[key] = Bank(var_name, config, address, limit)
        return _banks[key]


def configs_at(service_address: str) -> dict[str, Config]:
    """Of the banks that this process has used there, by name."""
    address = _address(service_address)
    with _lock:
        return {name: config for (at, name), config in _configs.items() if at == address}


def _address(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"service_address must be a string, not {type(text).__name__}.")
    if storage_location.is_url(text):
        return storage_location.parse(text)
    return text and target_of(text)


def _differences(first: Config, second: Config) -> str:
    return ", ".join(
        f"{'initializer' if field.name == '_initial' else field.name} is {old}, not {new}"
        for field in dataclasses.fields(Config)
        if field.compare
        and (old := getattr(first, field.name)) != (new := getattr(second, field.name))
    )
