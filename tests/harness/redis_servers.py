"""Redis servers of a test's own, on loopback ports that it has reserved.

with redis_servers.standalone() as server:
    TableOptions(storage=server.url(namespace="a"))
"""

import contextlib
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import quote, urlencode

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

HOST = "127.0.0.1"
PROGRAM = Path(__file__).parents[2] / ".venv-redis/bin/redis-server"
# Long, so that only the tests that are about time can meet it.
TIMEOUT_MS = 60_000


def wait_until(condition, what):
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        with contextlib.suppress(redis.ConnectionError, redis.TimeoutError):
            if result := condition():
                return result
        time.sleep(0.02)
    raise TimeoutError(f"waited in vain until {what}")


def certificate(folder, name, subject):
    """The paths of a self-signed certificate and its key."""
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName={subject}"]
    program = shutil.which("openssl", path=PROGRAM.parent) or "openssl"
    subprocess.run([program, *command.split(), *names, "-out", cert, "-keyout", key], check=True)
    return str(cert), str(key)


def url(scheme, ports, login="", database=0, host=HOST, **settings):
    hosts = ",".join(f"{host}:{port}" for port in ports)
    query = urlencode({"timeout_ms": TIMEOUT_MS, **settings}, quote_via=quote)
    return f"{scheme}://{login}{login and '@'}{hosts}/{database}?{query}"


class Server:
    """Its ports stay reserved while it is down, so that nothing else can answer there."""

    def __init__(self, *config, sentinel=False):
        if not PROGRAM.exists():
            raise FileNotFoundError(f"there is no {PROGRAM}. Run `make install-redis`")
        self.folder = Path(tempfile.mkdtemp(prefix="redis-"))
        self._reserved, self._process = [], None
        self.port = self.reserve_port()
        self.config = [f"bind {HOST}", f"port {self.port}", *config]
        self._flags = ["--sentinel"] if sentinel else ["--save", ""]
        self.client = redis.Redis(
            HOST, self.port, socket_timeout=60, protocol=2, retry=Retry(NoBackoff(), 0)
        )

    def reserve_port(self):
        # A socket that is bound but does not listen refuses connections, and lets Redis bind too.
        self._reserved.append(holder := socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        return holder.getsockname()[1]

    def url(self, **settings):
        return url("redis", [self.port], **settings)

    def start(self):
        (config := self.folder / "redis.conf").write_text("\n".join(self.config) + "\n")
        with open(log := self.folder / "log", "w") as output:
            command = [PROGRAM, config, *self._flags]
            self._process = subprocess.Popen(command, cwd=self.folder, stdout=output, stderr=output)

        def answers():
            assert self._process.poll() is None, log.read_text()
            return self.client.ping()

        wait_until(answers, "Redis answers")
        return self

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()
        self.client.connection_pool.disconnect()

    @contextlib.contextmanager
    def forgetting(self):
        """Afterwards it is back from a snapshot that was taken before."""
        self.client.save()
        yield
        self.kill()
        self.start()

    @contextlib.contextmanager
    def stalled(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        for holder in self._reserved:
            holder.close()
        shutil.rmtree(self.folder)


@contextlib.contextmanager
def standalone(*config):
    with Server(*config) as server:
        yield server.start()


class Cluster:
    def __init__(self, nodes):
        self.nodes = nodes

    def url(self, **settings):
        return url("redis+cluster", [node.port for node in self.nodes], **settings)

    def wait_until_up(self):
        wait_until(
            lambda: all(n.client.cluster("info")["cluster_state"] == "ok" for n in self.nodes),
            "the cluster is up",
        )
        return self

    def move_slot(self, key, source, target, midway=lambda: None):
        """`midway` runs while the keys have moved but the slot has not, so that clients get ASK."""
        slot = source.client.execute_command("CLUSTER KEYSLOT", key)
        source_id, target_id = (n.client.execute_command("CLUSTER MYID") for n in (source, target))
        target.client.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", source_id)
        source.client.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", target_id)
        while keys := source.client.execute_command("CLUSTER GETKEYSINSLOT", slot, 100):
            source.client.migrate(HOST, target.port, keys, 0, TIMEOUT_MS)
        midway()
        for node in dict.fromkeys([target, source, *self.nodes]):
            node.client.execute_command("CLUSTER SETSLOT", slot, "NODE", target_id)


@contextlib.contextmanager
def cluster(size=3, config_of=lambda node: []):
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(Server("cluster-enabled yes")) for _ in range(size)]
        buses = [node.reserve_port() for node in nodes]
        for number, (node, bus) in enumerate(zip(nodes, buses)):
            node.config += [f"cluster-port {bus}", "cluster-node-timeout 60000", *config_of(node)]
            send = node.start().client.execute_command
            slots = (16384 * number // size, 16384 * (number + 1) // size - 1)
            send("CLUSTER ADDSLOTSRANGE", *slots)
            send("CLUSTER SET-CONFIG-EPOCH", number + 1)
            for earlier, its_bus in zip(nodes[:number], buses):
                send("CLUSTER MEET", HOST, earlier.port, its_bus)
        yield Cluster(nodes).wait_until_up()


class Watched:
    """A master, its replicas, and the sentinel that watches them."""

    def __init__(self, sentinel, master, replicas):
        self.sentinel, self.master, self.replicas = sentinel, master, replicas

    def url(self, **settings):
        return url("redis+sentinel", [self.sentinel.port], master="rows", **settings)

    def master_port(self):
        return self.sentinel.client.sentinel_master("rows")["port"]


def sentinel_of(port):
    """Not started yet. It takes the master for dead only once the test lowers the time for that."""
    config = [
        f"sentinel monitor rows {HOST} {port} 1",
        "sentinel down-after-milliseconds rows 60000",
        "sentinel failover-timeout rows 10000",
    ]
    return Server(*config, sentinel=True)


@contextlib.contextmanager
def watched(replica_count=2):
    with contextlib.ExitStack() as stack:
        eager = "repl-diskless-sync-delay 0"
        master = stack.enter_context(standalone(eager))
        follow = f"replicaof {HOST} {master.port}"
        replicas = [stack.enter_context(standalone(eager, follow)) for _ in range(replica_count)]
        wait_until(
            lambda: all(each.client.info()["master_link_status"] == "up" for each in replicas),
            "the replicas are in step",
        )
        sentinel = stack.enter_context(sentinel_of(master.port)).start()

        def knows_replicas():
            known = sentinel.client.sentinel_slaves("rows")
            return sum(each["master-link-status"] == "ok" for each in known) == replica_count

        wait_until(knows_replicas, "the sentinel knows the replicas")
        yield Watched(sentinel, master, replicas)
