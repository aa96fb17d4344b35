"""Reads from the Redis of a URL, for the commands.

It checks certificates as kernels/redis/ does, and needs no command that a read-only user lacks.
redis-py's cluster client does neither, so only its connections are used.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import ssl
from collections.abc import Iterator
from typing import Any

import redis

from tfra_compat.storage_location import StorageLocation

_Address = tuple[str, int]
_MOST_REDIRECTIONS = 16
# From release 6 on, redis-py turns the first word of these replies into a type.
_FIRST_WORDS: dict[type, str] = {
    redis.exceptions.MovedError: "MOVED ",
    redis.exceptions.AskError: "ASK ",
}


class _Connection(redis.Connection):
    """On a socket that is already open, and whose certificate has been checked."""

    def __init__(self, opened: socket.socket) -> None:
        super().__init__(protocol=2, socket_timeout=opened.gettimeout())
        self._opened = opened

    def _connect(self) -> socket.socket:
        return self._opened

    def ask(self, *command: object) -> Any:
        self.send_command(*command)
        return self.read_response()


class Link:
    """Its methods raise OSError and RedisError, which never quote the password."""

    def __init__(self, location: StorageLocation, closing: contextlib.ExitStack) -> None:
        self._location, self._servers, self._closing = location, location.servers, closing
        self._connections: dict[_Address, _Connection] = {}
        self._masters = self._find_masters()

    def ping(self) -> None:
        for connection in map(self._to, self._masters):
            # A user that may only read tables has logged in by then.
            with contextlib.suppress(redis.exceptions.NoPermissionError):
                connection.ask("PING")

    def scan_iter(self, pattern: str, count: int) -> Iterator[bytes]:
        for master in self._masters:
            cursor = None
            while cursor != b"0":
                question = "SCAN", cursor or 0, "MATCH", pattern, "COUNT", count
                cursor, keys = self._to(master).ask(*question)
                yield from keys

    def hgetall(self, key: str) -> dict[bytes, bytes]:
        words = self._ask("HGETALL", key)
        return dict(zip(words[::2], words[1::2]))

    def hmget(self, key: str, *fields: object) -> Any:
        return self._ask("HMGET", key, *fields)

    def _ask(self, *command: object) -> Any:
        """Another node of a cluster names the one that has the key, or is about to get it."""
        address, is_moving = self._masters[0], False
        for _ in range(_MOST_REDIRECTIONS):
            try:
                if is_moving:
                    self._to(address).ask("ASKING")
                return self._to(address).ask(*command)
            except redis.ResponseError as error:
                said = _FIRST_WORDS.get(type(error), "") + str(error)
                if not said.startswith(("MOVED ", "ASK ")):
                    raise
                if self._servers.kind != "cluster":
                    raise redis.RedisError("it is a node of a cluster: use redis+cluster") from None
                host, _, port = said.split()[-1].rpartition(":")
                address, is_moving = (host or address[0], int(port)), said.startswith("ASK ")
        raise redis.RedisError("the nodes of the cluster disagree on which has a key")

    def _find_masters(self) -> list[_Address]:
        kind, addresses = self._servers[:2]
        if not kind:
            return list(addresses)
        ask = self._ask_node if kind == "cluster" else self._ask_sentinel
        for address in addresses[:-1]:
            with contextlib.suppress(OSError, redis.RedisError):
                return ask(address)
        return ask(addresses[-1])

    def _ask_node(self, node: _Address) -> list[_Address]:
        ranges = self._to(node).ask("CLUSTER", "SLOTS")
        if not ranges:
            raise redis.RedisError("the cluster serves no slots")
        masters = (each[2] for each in ranges)
        return sorted({(host.decode() if host else node[0], port) for host, port, *_ in masters})

    def _ask_sentinel(self, sentinel: _Address) -> list[_Address]:
        connection, name = self._open(sentinel), self._location.settings["master"]
        question = "SENTINEL", "get-master-addr-by-name", name
        try:
            master = connection.ask(*question)
        except redis.AuthenticationError:
            self._log_in(connection := self._open(sentinel))
            master = connection.ask(*question)
        if not master:
            raise redis.RedisError(f"the sentinel knows no master '{name}'")
        return [(master[0].decode(), int(master[1]))]

    def _to(self, address: _Address) -> _Connection:
        if address not in self._connections:
            self._log_in(connection := self._open(address))
            if self._servers.database:
                connection.ask("SELECT", self._servers.database)
            self._connections[address] = connection
        return self._connections[address]

    def _log_in(self, connection: _Connection) -> None:
        variable = self._location.settings.get("password_env", "TFRA_COMPAT_REDIS_PASSWORD")
        user, password = self._servers.user, self._location.password or os.environ.get(variable)
        if not (user or password):
            return
        # As part of connecting: redis-py greets the server first, which NOAUTH would break off.
        connection.username, connection.password = user, password
        try:
            connection.connect()
        except (redis.ResponseError, redis.AuthenticationError):
            # Not in the server's words, which may quote the arguments.
            raise redis.RedisError("it does not accept the user and password") from None

    def _open(self, address: _Address) -> _Connection:
        """As Url::NamesOf says, a node that the URL does not name may show a name that it does."""
        given = [host for host, _ in self._servers.addresses]
        names = [address[0], *([] if address[0] in given else given)]
        # Python checks one name, and sends that as SNI unless it is an address.
        *others, last = sorted(dict.fromkeys(names), key=_is_address)
        for name in others:
            with contextlib.suppress(ssl.SSLCertVerificationError):
                return self._open_as(address, name)
        return self._open_as(address, last)

    def _open_as(self, address: _Address, name: str) -> _Connection:
        return _Connection(self._closing.enter_context(self._socket_to(address, name)))

    def _socket_to(self, address: _Address, name: str) -> socket.socket:
        settings = self._location.settings
        timeout = int(settings.get("timeout_ms", 10_000)) / 1000
        if not self._servers.uses_tls:
            return socket.create_connection(address, timeout)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if "ca" in settings:
            context.load_verify_locations(settings["ca"])
        else:
            context.load_default_certs()
        if "cert" in settings:
            # OpenSSL would otherwise ask the terminal for the passphrase of a key.
            context.load_cert_chain(settings["cert"], settings["key"], password="")
        return context.wrap_socket(socket.create_connection(address, timeout), server_hostname=name)


def _is_address(name: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return False
