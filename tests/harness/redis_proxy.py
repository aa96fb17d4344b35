"""Stands between a client and a test's Redis server, to hold up or lose what they send."""

import contextlib
import socket
import threading

from harness.redis_servers import HOST

LOSE = object()


@contextlib.contextmanager
def proxy(server, watch):
    """Gives its port. For each connection, `watch()` gives a function for its requests and one for
    its replies. They see the bytes before those go on, and hang up by returning False, or drop
    them in silence by returning LOSE.
    """
    listener = socket.create_server((HOST, 0))

    def relay(source, target, inspect):
        with source, target, contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and (verdict := inspect(data)):
                if verdict is not LOSE:
                    target.sendall(data)
            source.shutdown(socket.SHUT_RDWR)
            target.shutdown(socket.SHUT_RDWR)

    def connect(client):
        upstream = socket.create_connection((HOST, server.port))
        request, reply = watch()
        for route in ((client, upstream, request), (upstream.dup(), client.dup(), reply)):
            threading.Thread(target=relay, args=route, daemon=True).start()

    def accept():
        with contextlib.suppress(OSError):
            while True:
                connect(listener.accept()[0])

    threading.Thread(target=accept, daemon=True).start()
    with listener:
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


class Gate:
    """A `watch` that can keep requests from Redis for a while."""

    def __init__(self):
        self._word, self._held, self._opened = None, [], threading.Event()

    def __call__(self):
        return self._request, lambda _: True

    @contextlib.contextmanager
    def holding(self, word):
        """Gives the list of the requests with that word, of which a connection adds one."""
        self._held, self._opened, self._word = [], threading.Event(), word
        try:
            yield self._held
        finally:
            self._word = None
            self._opened.set()

    def _request(self, data):
        if (word := self._word) and word in data:
            self._held.append(data)
            self._opened.wait()
        return True


class Nat:
    """A `watch` that can forget its connections. They stay open, and pass nothing on."""

    def __init__(self):
        self._epoch = 0

    def __call__(self):
        born = self._epoch

        def passes(_):
            return born == self._epoch or LOSE

        return passes, passes

    def forget(self):
        self._epoch += 1
