"""What `inspect` and `doctor` ask of a Redis. docs/redis.md specifies the keys that are read."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

from tfra_compat.cli.errors import CommandError
from tfra_compat.cli.redis_link import Link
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
    """Raises CommandError unless every master answers, and accepts the login."""
    with _connected(location) as client:
        client.ping()


@contextlib.contextmanager
def _connected(location: StorageLocation) -> Iterator[Link]:
    try:
        with contextlib.ExitStack() as closing:
            yield Link(location, closing)
    except OSError as error:
        raise CommandError(f"cannot read {location}: {error}") from None


def _tables(client: Link, namespace: str) -> list[LiveTable]:
    prefix = f"tfra_compat:{quote(namespace).replace('~', '%7E')}:"
    heads = collections.defaultdict(set)
    for key in client.scan_iter(f"{prefix}*", count=1000):
        if head := re.fullmatch(r"([^:]*):\d+", key.decode()[len(prefix) :]):
            heads[unquote(head[1])].add(key.decode())
    tables = [LiveTable(name) for name in sorted(heads)]
    for table in tables:
        for head_key in heads[table.name]:
            _add_shard(client, head_key, table)
    return [table for table in tables if table.shards or table.drafts]


def _add_shard(client: Link, head: str, table: LiveTable) -> None:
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
