"""Turns TFRA's JSON file of Redis settings into the arguments of a table."""

from __future__ import annotations

import json
import os
from typing import Any

from tfra_compat import storage_location

_PATH_VARIABLE = "TFRA_REDIS_CONFIG_PATH"
_KINDS = {0: "cluster", 1: "sentinel", 2: ""}
_ROWS_IN_CHECKPOINTS, _ROWS_STAY_IN_REDIS = 0, 2

# With TFRA's defaults, which also give the types.
_HONOURED: dict[str, Any] = {
    "redis_connection_mode": 1,
    "redis_master_name": "master",
    "redis_host_ip": ["127.0.0.1"],
    "redis_host_port": [6379],
    "redis_user": "default",
    "redis_password": "",
    "redis_db": 0,
    "redis_connect_timeout": 0,
    "redis_socket_timeout": 0,
    "model_tag_runtime": "test",
    "table_store_mode": 1,
}
# They tune TFRA's client and its layout of keys, and no result depends on them.
_TUNING = """keys_sending_size redis_conn_pool_size redis_connect_keep_alive
    redis_connection_lifetime redis_hash_tags_hypodispersion redis_sentinel_connect_timeout
    redis_sentinel_socket_timeout redis_wait_timeout storage_slice storage_slice_import
    using_hash_storage_slice""".split()
# TFRA's default, which is all that is accepted, and why.
_FIXED: dict[str, tuple[Any, str]] = {
    "redis_read_access_slave": (False, "rows are read from masters"),
    "redis_sentinel_user": ("default", "sentinels have no login of their own"),
    "redis_sentinel_password": ("", "sentinels have no login of their own"),
    "redis_hash_tags_import": ([], "the table chooses its own cluster slots"),
    "redis_hash_tags_runtime": ([], "the table chooses its own cluster slots"),
    "expire_model_tag_in_seconds": (604800, "nothing in Redis gets a time to live"),
    "using_md5_prefix_name": (False, "rows that TFRA left under such names would go unnoticed"),
    "model_lib_abs_dir": ("/tmp/", "a checkpoint holds its own rows"),
    "model_tag_import": (None, "it must equal model_tag_runtime. Copy rows by a checkpoint"),
}


def read(path: Any, path_variable: str | None) -> dict[str, Any]:
    if path_variable and path_variable not in os.environ:
        raise ValueError(f"redis_config_abs_dir_env: {path_variable} is not in the environment")
    path = os.environ.get(path_variable or _PATH_VARIABLE, path)
    if not path:
        raise ValueError(f"RedisTableConfig needs redis_config_abs_dir, or {_PATH_VARIABLE}")
    try:
        with open(path, encoding="utf-8-sig") as file:
            return _table_arguments(json.load(file))
    except (OSError, ValueError) as error:
        raise ValueError(f"Redis config '{path}': {error}") from None


def _table_arguments(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError("it must hold a JSON object")
    if unknown := sorted(set(given) - {*_HONOURED, *_TUNING, *_FIXED}):
        raise ValueError(f"there is no setting {', '.join(unknown)}")
    settings = {key: _checked(key, given.get(key, default)) for key, default in _HONOURED.items()}
    if settings["table_store_mode"] not in (0, 1, 2):
        raise ValueError("table_store_mode must be 0, 1 or 2")
    for key, (default, reason) in _FIXED.items():
        if key in given and given[key] != default and not _is_moot(key, given[key], settings):
            raise ValueError(f"{key} cannot be honoured: {reason}")
    arguments: dict[str, Any] = {"storage": _url(settings)}
    if settings["table_store_mode"] == _ROWS_STAY_IN_REDIS:
        arguments["checkpoint"] = False
    return arguments


def _checked(key: str, value: Any) -> Any:
    # An error never repeats a value, which may be a password.
    default = _HONOURED[key]
    if not isinstance(default, list):
        if type(value) is not type(default):
            raise ValueError(f"{key} must be of type {type(default).__name__}")
        return value
    values = value if isinstance(value, list) else [value]
    if not values or any(type(each) is not type(default[0]) for each in values):
        raise ValueError(f"{key} must be a list of {type(default[0]).__name__}")
    return values


def _is_moot(key: str, value: Any, settings: dict[str, Any]) -> bool:
    if key == "model_tag_import":
        return value == settings["model_tag_runtime"]
    if key == "expire_model_tag_in_seconds":
        return isinstance(value, int) and value < 0
    if key == "using_md5_prefix_name":
        return settings["table_store_mode"] == _ROWS_IN_CHECKPOINTS
    if key == "model_lib_abs_dir":
        return settings["table_store_mode"] != 1
    return key.startswith("redis_sentinel_") and settings["redis_connection_mode"] != 1


def _url(settings: dict[str, Any]) -> storage_location.StorageLocation:
    kind = _KINDS.get(settings["redis_connection_mode"])
    if kind is None:
        raise ValueError(
            "redis_connection_mode must be 0 (cluster), 1 (sentinel) or 2 (standalone)"
        )
    hosts, ports = settings["redis_host_ip"], settings["redis_host_port"]
    if len(hosts) != len(ports):
        raise ValueError("redis_host_ip and redis_host_port must be equally long")
    if any(set(host) & set("/?#@,") for host in hosts):
        raise ValueError("redis_host_ip must hold host names or addresses")
    user = "" if settings["redis_user"] == "default" else settings["redis_user"]
    servers = storage_location.Servers(kind, list(zip(hosts, ports)), settings["redis_db"], user)

    query = {"namespace": settings["model_tag_runtime"], "mode": "share"}
    if kind == "sentinel":
        query["master"] = settings["redis_master_name"]
    if settings["table_store_mode"] != _ROWS_IN_CHECKPOINTS:
        query["after_tfra"] = "1"
    if timeout := max(settings["redis_connect_timeout"], settings["redis_socket_timeout"]):
        query["timeout_ms"] = str(timeout)
    return storage_location.redis_url(servers, settings["redis_password"], query)
