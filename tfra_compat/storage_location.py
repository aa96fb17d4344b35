"""Where a table keeps its rows: the value of `TableOptions.storage`."""

from __future__ import annotations

import re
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


class StorageLocation(str):
    """ "memory", "gpu" or a Redis URL. The text is safe to show: the password is kept beside it."""

    password: str | None = None

    @property
    def is_redis(self) -> bool:
        return self.startswith("redis")

    @property
    def settings(self) -> dict[str, str]:
        return dict(parse_qsl(self.partition("?")[2]))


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
    query = "&".join(f"{key}={quote(text)}" for key, text in settings.items())
    location = StorageLocation(f"{url['scheme']}://{user}{url['place']}{query and '?'}{query}")
    if url["password"]:
        location.password = unquote(url["password"])
    return location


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
    kind, hosts = url["kind"], url["hosts"].split(",")
    ports = [int(port[1]) for host in hosts if (port := re.search(r":(\d+)$", host))]
    faults = {
        "a port must be from 1 to 65535": not all(0 < port < 65536 for port in ports),
        "several hosts need redis+cluster:// or redis+sentinel://": len(hosts) > 1 and not kind,
        "a cluster has only database 0": kind == "cluster" and int(url["database"] or 0) != 0,
        "redis+sentinel:// and master=NAME go together": (kind == "sentinel")
        != ("master" in settings),
        "ca, cert and key need rediss://": not url["scheme"].startswith("rediss")
        and not settings.keys().isdisjoint({"ca", "cert", "key"}),
        "cert and key go together": ("cert" in settings) != ("key" in settings),
        "give a password or password_env, not both": url["password"] and "password_env" in settings,
    }
    for message, is_at_fault in faults.items():
        if is_at_fault:
            raise ValueError(f"storage: {message}")
