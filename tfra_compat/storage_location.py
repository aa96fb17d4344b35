"""Where a table keeps its rows: the value of `TableOptions.storage`.

Only this module takes Redis URLs apart or puts them together.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote

MODES = ("own", "share", "read", "replace")

_HOST = r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::\d{1,5})?"
_URL = re.compile(
    r"(?P<scheme>rediss?(?:\+(?P<kind>cluster|sentinel))?)://"
    r"(?:(?P<user>[^:@/?#]*)(?::(?P<password>[^/?#]*))?@)?"
    rf"(?P<place>(?P<hosts>{_HOST}(?:,{_HOST})*)(?:/(?P<database>\d{{0,9}}))?)"
    r"(?:\?(?P<query>[^#@]*))?",
    re.ASCII,
)
_TEXT = (r"[^\0]+", "some text")
_SETTINGS = {
    "namespace": _TEXT,
    "mode": ("|".join(MODES), f"one of {', '.join(MODES)}"),
    "timeout_ms": (r"[1-9]\d{0,8}", "a positive number of milliseconds"),
    "replicas": (r"\d{1,3}", "a number"),
    "cache_mb": (r"\d{1,6}", "a number of megabytes below a million"),
    "after_tfra": ("0|1", "0 or 1"),
    "master": _TEXT,
    "password_env": _TEXT,
    "ca": _TEXT,
    "cert": _TEXT,
    "key": _TEXT,
}


class Servers(NamedTuple):
    """Whom a Redis URL names. `kind` is "cluster", "sentinel", or "" for a single server."""

    kind: str
    addresses: Sequence[tuple[str, int]]
    database: int = 0
    user: str = ""
    uses_tls: bool = False


class StorageLocation(str):
    """ "memory", "gpu" or a Redis URL. The text is safe to show: the password is kept beside it."""

    password: str | None = None

    @property
    def is_redis(self) -> bool:
        return self.startswith("redis")

    @property
    def settings(self) -> dict[str, str]:
        return dict(parse_qsl(self.partition("?")[2]))

    @property
    def servers(self) -> Servers:
        url = _URL.fullmatch(self)
        assert url, "only a Redis URL has servers"
        return _servers(url)

    def with_setting(self, key: str, value: object) -> StorageLocation:
        others = {name: text for name, text in self.settings.items() if name != key}
        changed = parse(self.partition("?")[0] + _query({**others, key: str(value)}))
        changed.password = self.password
        return changed


def is_url(text: str) -> bool:
    """Whether it is meant as a Redis URL, though `parse` may refuse it."""
    return re.match(r"redis[^/:]*://", text) is not None


def redis_url(servers: Servers, password: str, settings: Mapping[str, str]) -> StorageLocation:
    """Raises as `parse` does."""
    scheme = "redis" + "s" * servers.uses_tls + (servers.kind and f"+{servers.kind}")
    login = f"{quote(servers.user, safe='')}:{quote(password, safe='')}"
    hosts = (f"[{h}]:{port}" if ":" in h else f"{h}:{port}" for h, port in servers.addresses)
    return parse(f"{scheme}://{login}@{','.join(hosts)}/{servers.database}{_query(settings)}")


def hide_urls(text: str) -> str:
    """For a message that quotes what the user wrote, which may hold a password."""
    return re.sub(r"(rediss?(?:\+\w+)?://)\S*", r"\1...", text)


def parse(value: object) -> StorageLocation:
    """Raises TypeError or ValueError, which never repeat the value: it may hold a password."""
    if isinstance(value, StorageLocation):
        return value
    if not isinstance(value, str):
        raise TypeError(f"storage must be a string, not of type {type(value).__name__}")
    if value in ("memory", "gpu"):
        return StorageLocation(value)
    url = _URL.fullmatch(value)
    if not url:
        raise ValueError(
            "storage must be 'memory', 'gpu' or a URL of the form "
            "redis[s][+cluster|+sentinel]://[[user]:password@]host[:port][,host...][/db][?settings]"
            ". Percent-encode any of @ / ? # in a password or a setting"
        )
    settings = _settings(url["query"] or "")
    _check_agreement(url, settings)
    user = f"{quote(unquote(url['user']), safe='')}@" if url["user"] else ""
    location = StorageLocation(f"{url['scheme']}://{user}{url['place']}{_query(settings)}")
    if url["password"]:
        location.password = unquote(url["password"])
    return location


def _servers(url: re.Match[str]) -> Servers:
    kind = url["kind"] or ""
    addresses = [
        (host.strip("[]"), int(port or (26379 if kind == "sentinel" else 6379)))
        for host, port in re.findall(r"(\[.*?\]|[^:,]+):?(\d*)", url["hosts"])
    ]
    uses_tls = url["scheme"].startswith("rediss")
    return Servers(kind, addresses, int(url["database"] or 0), unquote(url["user"] or ""), uses_tls)


def _query(settings: Mapping[str, str]) -> str:
    query = "&".join(f"{key}={quote(text)}" for key, text in settings.items())
    return query and f"?{query}"


def _settings(query: str) -> dict[str, str]:
    settings: dict[str, str] = {}
    for key, text in parse_qsl(query.replace("+", "%2B"), keep_blank_values=True):
        if key not in _SETTINGS:
            raise ValueError(f"storage: a Redis URL takes only the settings {', '.join(_SETTINGS)}")
        pattern, meaning = _SETTINGS[key]
        if key in settings or not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"storage: {key} must be {meaning}, and be given once")
        settings[key] = text
    return settings


def _check_agreement(url: re.Match[str], settings: dict[str, str]) -> None:
    kind, addresses, database, _, uses_tls = _servers(url)
    faults = {
        "a port must be from 1 to 65535": not all(0 < port < 65536 for _, port in addresses),
        "several hosts need redis+cluster:// or redis+sentinel://": len(addresses) > 1 and not kind,
        "a cluster has only database 0": kind == "cluster" and database != 0,
        "redis+sentinel:// and master=NAME go together": (kind == "sentinel")
        != ("master" in settings),
        "ca, cert and key need rediss://": not uses_tls
        and not settings.keys().isdisjoint({"ca", "cert", "key"}),
        "cert and key go together": ("cert" in settings) != ("key" in settings),
        "give a password or password_env, not both": url["password"] and "password_env" in settings,
    }
    for message, is_at_fault in faults.items():
        if is_at_fault:
            raise ValueError(f"storage: {message}")
