"""What `inspect` and `doctor` ask of a Redis. docs/contributing/redis-format.md has the keys."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from tfra_compat.cli.errors import CommandError
from tfra_compat.storage_location import StorageLocation

if TYPE_CHECKING:
    from tfra_compat.cli.redis_link import Link

_BRANCHES = 16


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
        import redis
    except ImportError:
        raise CommandError("reading Redis needs its Python client: pip install redis") from None
    from tfra_compat.cli.redis_link import Link

    try:
        with contextlib.ExitStack() as closing:
            yield Link(location, closing)
    except (OSError, redis.RedisError) as error:
        raise CommandError(f"cannot read {location}: {error}") from None


def _tables(client: Link, namespace: str) -> list[LiveTable]:
    prefix = f"tfra_compat:{quote(namespace).replace('~', '%7E')}:"
    heads: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for key in client.scan_iter(f"{prefix}*", count=1000):
        if head := re.fullmatch(r"([^:]*):(\d+)", key.decode()[len(prefix) :]):
            heads[unquote(head[1])][int(head[2])] = key.decode()
    tables = [LiveTable(name) for name in sorted(heads)]
    for table in tables:
        shards = heads[table.name]
        # A Session that restored into more partitions has left the further ones behind.
        count = client.hmget(shards[0], "shards")[0] if 0 in shards else None
        for shard, head_key in shards.items():
            _add_shard(client, head_key, table, is_extra=bool(count) and shard >= int(count or 0))
    return [table for table in tables if table.shards or table.drafts]


def _add_shard(client: Link, head: str, table: LiveTable, is_extra: bool) -> None:
    fields = client.hgetall(head)
    table.drafts += sum(field.startswith(b"draft:") for field in fields)
    if is_extra or b"live" not in fields:
        return
    if fields.get(b"format") not in (b"1", b"2"):
        raise CommandError(f"the table '{table.name}' needs a newer tfra_compat")
    generation = f"{head}:{fields[b'live'].decode()}"
    buckets, layout = int(generation.rpartition("x")[2]), client.hgetall(generation)
    counts = [_rows_from(client, generation, root) for root in range(3 * buckets)]
    if not layout or None in counts:
        raise CommandError(f"Redis has lost a part of the table '{table.name}', or is replacing it")
    names = [name.decode() for field, name in layout.items() if field.startswith(b"name")]
    table.declared = layout[b"contract"].decode()
    table.slots = sorted(name[1:].lstrip("/") for name in names if name != ".")
    table.shards += 1
    table.rows += sum(filter(None, counts if layout[b"legacy"] == b"2" else counts[buckets:]))


def _rows_from(client: Link, generation: str, root: int) -> int | None:
    """In a root page and all below it. None if one of them is missing."""
    pages, total = [root], 0
    while pages:
        key = f"{generation}:{pages.pop()}"
        rows, below, *versions = client.hmget(key, "rows", "below", "version", "full_version")
        if not any(versions):
            return None
        total += int(rows or 0)
        if below:
            first = int.from_bytes(below[:4], "little")
            pages += range(first, first + _BRANCHES)
    return total
