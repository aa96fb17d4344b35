"""What `inspect` and `doctor` ask of a Redis. docs/redis.md specifies the keys that are read."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from tfra_compat.cli.errors import CommandError
from tfra_compat.storage_location import StorageLocation


@dataclasses.dataclass
class LiveTable:
    name: str
    declared: str = ""
    shards: int = 0
    rows: int = 0
    slots: list[str] = dataclasses.field(default_factory=list)
    # Copies that a Session has loaded and not made live.
    drafts: int = 0


def summarize(location: StorageLocation) -> list[LiveTable]:
    """The tables in the URL's namespace."""
    with _connected(location) as client:
        return _tables(client, location.settings.get("namespace", ""))


def ping(location: StorageLocation) -> None:
    """Raises CommandError unless the server answers, and accepts the login."""
    with _connected(location) as client:
        import redis

        # A user that may only read tables is refused this command, but has logged in by then.
        with contextlib.suppress(redis.exceptions.NoPermissionError):
            client.ping()


@contextlib.contextmanager
def _connected(location: StorageLocation) -> Iterator[Any]:
    try:
        import redis
    except ImportError:
        raise CommandError("reading Redis needs its Python client: pip install redis") from None
    try:
        yield _connect(location)
    except (redis.RedisError, redis.exceptions.RedisClusterException, OSError) as error:
        cause, password = str(error), _password(location)
        # A server that does not know the AUTH command quotes the start of its arguments.
        if isinstance(error, redis.AuthenticationError) or (password and "AUTH" in cause.upper()):
            cause = "it does not accept the user and password"
        raise CommandError(f"cannot read {location}: {cause}") from None


def _password(location: StorageLocation) -> str | None:
    variable = location.settings.get("password_env", "TFRA_COMPAT_REDIS_PASSWORD")
    return location.password or os.environ.get(variable)


def _connect(location: StorageLocation) -> Any:
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    settings = location.settings
    kind, addresses, database, user, uses_tls = location.servers
    login: dict[str, Any] = {"username": user or None, "password": _password(location)}
    link: dict[str, Any] = {"retry": Retry(NoBackoff(), 0), "protocol": 2}
    for name in ("socket_timeout", "socket_connect_timeout"):
        link[name] = int(settings.get("timeout_ms", 10_000)) / 1000
    if uses_tls:
        link.update(ssl=True, ssl_check_hostname=True, ssl_ca_certs=settings.get("ca"))
        link.update(ssl_certfile=settings.get("cert"), ssl_keyfile=settings.get("key"))
    if kind == "cluster":
        nodes = [redis.cluster.ClusterNode(*address) for address in addresses]
        return redis.RedisCluster(startup_nodes=nodes, **login, **link)
    if kind == "sentinel":
        for extra in ({}, login):
            try:
                sentinels = redis.Sentinel(addresses, sentinel_kwargs={**link, **extra})
                addresses = [sentinels.discover_master(settings["master"])]
                break
            except redis.ConnectionError:
                if extra:
                    raise
    host, port = addresses[0]
    return redis.Redis(host, port, database, **login, **link)


def _tables(client: Any, namespace: str) -> list[LiveTable]:
    prefix = f"tfra_compat:{quote(namespace).replace('~', '%7E')}:"
    heads = collections.defaultdict(set)
    for key in client.scan_iter(f"{prefix}*", count=1000):
        if head := re.fullmatch(r"([^:]*):\d+", key.decode()[len(prefix) :]):
            heads[unquote(head[1])].add(key.decode())
    tables = [LiveTable(name) for name in sorted(heads)]
    for table in tables:
        for key in heads[table.name]:
            _add_shard(client, key, table)
    return [table for table in tables if table.shards or table.drafts]


def _add_shard(client: Any, head: str, table: LiveTable) -> None:
    fields = client.hgetall(head)
    table.drafts += sum(field.startswith(b"draft:") for field in fields)
    if b"live" not in fields:
        return
    if fields.get(b"format") != b"1":
        raise CommandError(f"the table '{table.name}' needs a newer tfra_compat")
    generation = f"{head}:{fields[b'live'].decode()}"
    buckets, layout = int(generation.rpartition("x")[2]), client.hgetall(generation)
    pages = [client.hmget(f"{generation}:{page}", "version", "rows") for page in range(3 * buckets)]
    if not layout or not all(version for version, _ in pages):
        raise CommandError(f"Redis has lost a part of the table '{table.name}', or is replacing it")
    names = [name.decode() for field, name in layout.items() if field.startswith(b"name")]
    table.declared = layout[b"contract"].decode()
    table.slots = sorted(name[1:].lstrip("/") for name in names if name != ".")
    table.shards += 1
    counted = pages if layout[b"legacy"] == b"2" else pages[buckets:]
    table.rows += sum(int(rows or 0) for _, rows in counted)
