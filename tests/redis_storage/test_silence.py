"""A socket that stays open and says nothing is replaced in time. A slow server is waited for."""

import contextlib
import socket
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import redis_proxy, redis_servers
from harness.redis_jobs import Job
from numpy.testing import assert_array_equal
from tensorflow.python.eager import context

from tfra_compat.explicit import Table

# A quarter of it passes before a silent socket is given up. The rest is for a loaded machine.
TIMEOUT_MS = 2400
IDS = range(200)


class Network:
    """Lies before every server. The test sets what it does to requests."""

    def __init__(self):
        self.nat, self.on_request = redis_proxy.Nat(), lambda _: True

    def __call__(self):
        request, reply = self.nat()

        def both(data):
            verdict = self.on_request(data)
            return request(data) if verdict is True else verdict

        return both, reply


@pytest.fixture(scope="module", params=["standalone", "sentinel", "cluster"])
def behind_network(request, server):
    network = Network()
    with contextlib.ExitStack() as stack:

        def port_before(node):
            return stack.enter_context(redis_proxy.proxy(node, network))

        scheme, settings = f"redis+{request.param}", {"timeout_ms": TIMEOUT_MS, "cache_mb": 0}
        if request.param == "cluster":
            ports = []

            def announce(node):
                ports.append(port_before(node))
                return [f"cluster-announce-port {ports[-1]}"]

            # So many that there is no time to wait for each in turn.
            stack.enter_context(redis_servers.cluster(5, announce))
        elif request.param == "sentinel":
            sentinel = stack.enter_context(redis_servers.sentinel_of(port_before(server))).start()
            ports, settings["master"] = [port_before(sentinel)], "rows"
        else:
            scheme, ports = "redis", [port_before(server)]

        yield network, redis_servers.url(scheme, ports, **settings)


@pytest.fixture
def network(behind_network):
    yield behind_network[0]
    behind_network[0].on_request = lambda _: True


@pytest.fixture
def job(behind_network):
    with counter(f"{behind_network[1]}&namespace={uuid.uuid4().hex}") as running:
        running.initialize().add_one(IDS)
        yield running


def counter(url):
    return Job(url, None, initializer=tf.zeros_initializer())


def assert_counted(job, count):
    assert_array_equal(job.find(IDS), np.full((len(IDS), 4), count))


def fill_the_pool(network, job, connections):
    gate = redis_proxy.Gate()
    network.on_request = gate()[0]
    with ThreadPoolExecutor(connections) as pool, gate.holding(b"HMGET") as held:
        for _ in range(connections):
            pool.submit(job.find, [1])
        redis_servers.wait_until(lambda: len(held) >= connections, "each has a connection")


def test_all_connections_fall_silent_before_a_lookup_and_within_a_write(network, job):
    fill_the_pool(network, job, 6)
    network.nat.forget()
    assert_counted(job, 1)

    fill_the_pool(network, job, 6)
    writes = []

    def forget_at_the_first_write(data):
        if (b"WATCH" in data or b"EVALSHA" in data) and not writes:
            writes.append(network.nat.forget())
        return True

    network.on_request = forget_at_the_first_write
    job.add_one(IDS)
    assert writes
    assert_counted(job, 2)


def test_a_long_command_succeeds_although_other_connections_are_answered(network, job):
    def delay(data):
        time.sleep(0.4 * TIMEOUT_MS / 1000 * (b"HMGET" in data))
        return True

    network.on_request = delay
    assert job.find([100])[0, 0] == 1


def test_a_busy_server_is_not_sent_the_command_again(server, url):
    def lookups():
        return server.client.info("commandstats")["cmdstat_hmget"]["calls"]

    with counter(url(timeout_ms=TIMEOUT_MS)) as job, ThreadPoolExecutor() as pool:
        job.initialize().add_one([100])
        job.find([100])
        before = lookups()
        with server.stalled():
            rows = pool.submit(job.find, [100])
            time.sleep(0.4 * TIMEOUT_MS / 1000)
        assert rows.result()[0, 0] == 1
        assert lookups() == before + 1


def test_a_silent_master_is_left_once_the_sentinel_names_another(server):
    network = Network()
    with (
        redis_proxy.proxy(server, network) as port,
        redis_servers.sentinel_of(port) as sentinel,
    ):
        url = redis_servers.Watched(sentinel.start(), server, []).url(timeout_ms=TIMEOUT_MS)
        with counter(url) as job:
            job.initialize().add_one(IDS)
            # Also on new connections.
            network.on_request = lambda _: redis_proxy.LOSE
            sentinel.client.sentinel_remove("rows")
            sentinel.client.sentinel_monitor("rows", redis_servers.HOST, server.port, 1)
            assert_counted(job, 1)


class Stragglers:
    """A `watch` whose chosen requests reach Redis long after they were sent again."""

    def __init__(self):
        self._words, self._released, self._answers = [], threading.Event(), threading.Semaphore(0)

    def __call__(self):
        late = []

        def request(data):
            if self._words and all(word in data for word in self._words[0].split(b" ")):
                late.append(self._words.pop(0))
                self._released.wait()
            return True

        def reply(_):
            if late:
                self._answers.release()
            return not late

        return request, reply

    @contextlib.contextmanager
    def overtaken(self, *requests):
        """Holds the first request with the first words, and so on. They arrive after the block."""
        self._words = list(requests)
        try:
            yield
        finally:
            self._released.set()
        assert not self._words
        assert all(self._answers.acquire(timeout=60) for _ in requests)


@pytest.fixture
def stragglers():
    return Stragglers()


@pytest.fixture
def late_url(server, stragglers, tmp_path):
    with redis_proxy.proxy(server, stragglers) as port:
        yield redis_servers.url("redis", [port], namespace=tmp_path.name, timeout_ms=TIMEOUT_MS)


def test_an_update_counts_once_when_its_first_copies_arrive_late(stragglers, late_url):
    with counter(late_url) as job:
        job.initialize().add_one(IDS)
        with stragglers.overtaken(b"EXEC\r", b"EVALSHA writer"):
            job.add_one(IDS)
            job.add_one(IDS)
        assert_counted(job, 3)


def test_an_update_that_was_turned_away_is_not_applied_by_its_late_copy(server, tmp_path):
    """A job that loads a column freezes the pages. Here it gives up, and they thaw."""
    first_copy = []

    def request(data):
        if first_copy == [None] and b"EVALSHA" in data and b"writer" in data:
            first_copy[0] = data
            return False
        # The writer has been turned away, and looks at the head before it reads the rows again.
        if any(first_copy) and b"HGETALL" in data:
            for page in pages:
                server.client.hdel(page, "frozen")
            with socket.create_connection((redis_servers.HOST, server.port)) as late:
                late.sendall(first_copy.pop())
                late.recv(1)
        return True

    with (
        redis_proxy.proxy(server, lambda: (request, lambda _: True)) as port,
        counter(redis_servers.url("redis", [port], namespace=tmp_path.name)) as job,
    ):
        job.initialize().add_one([100])
        for page in (pages := server.client.keys(f"tfra_compat:{tmp_path.name}:table:0:*:*")):
            server.client.hset(page, "frozen", 2**50)
        first_copy.append(None)
        job.add_one([100])
        assert not first_copy and job.find([100])[0, 0] == 2


def test_a_late_initializer_does_not_mark_trained_rows_as_initial(stragglers, late_url):
    with counter(late_url) as job:
        with stragglers.overtaken(b"contract content1"):
            job.initialize().train([100])
        [slot] = [each for each in job.graph.get_collection("variables") if "Adagrad" in each.name]
        rows = job.find([100])
        job.session.run(slot.initializer)
        assert_array_equal(job.find([100]), rows)


def remove(table):
    table.remove([b"a"])


def remove_and_clear(table):
    remove(table)
    table.clear()


@pytest.mark.parametrize("erase", [remove, Table.clear, remove_and_clear])
def test_a_late_removal_spares_the_string_that_came_back(stragglers, late_url, erase):
    with context.eager_mode():
        table = Table("t", 1, tf.string, storage=late_url)
        table.upsert([b"a"], [[1.0]])
        with stragglers.overtaken(b"EVALSHA :texts:"):
            erase(table)
            table.upsert([b"a"], [[2.0]])
        assert table.find([b"a"]).numpy().tolist() == [[2]]


def test_a_late_save_does_not_give_the_table_back_to_yesterday(stragglers, late_url, tmp_path):
    for name in "12":
        (tmp_path / name).mkdir()
    with counter(late_url) as first, counter(late_url) as second, counter(late_url) as again:
        first.initialize().train([1])
        with stragglers.overtaken(b"saved:"):
            checkpoint = first.save(tmp_path / "1/model")
            second.restore(checkpoint).save(tmp_path / "2/model")
            second.train([2])
        with pytest.raises(tf.errors.FailedPreconditionError, match="to a later job"):
            again.restore(checkpoint).train([9])


def test_a_late_deletion_spares_the_partition_that_came_back(stragglers, late_url, tmp_path):
    with Job(late_url, 2) as first, Job(late_url, None) as fewer, Job(late_url, 2) as more:
        checkpoint = first.initialize().train([1]).save(tmp_path / "model")
        with stragglers.overtaken(b"table:1 live"):
            fewer.restore(checkpoint).train([2])
            more.restore(checkpoint).train([3])
    with Job(f"{late_url}&mode=read", 2) as reader:
        assert sorted(reader.contents()) == [1, 3]


def test_the_notes_against_late_copies_do_not_pile_up(server, tmp_path):
    doomed, head = [], f"tfra_compat:{tmp_path.name}:table:0"

    def request(data):
        return not (doomed and b"EVALSHA" in data and b"lock_ends" in data and doomed.pop())

    def notes_after_a_hang_up():
        doomed.append(True)
        job.initialize().train([1])
        assert not doomed
        return [text for field, text in server.client.hgetall(head).items() if b"void" in field]

    with (
        redis_proxy.proxy(server, lambda: (request, lambda _: True)) as port,
        counter(redis_servers.url("redis", [port], namespace=tmp_path.name)) as job,
    ):
        job.initialize().train([1])
        server.client.hset(head, "void", f"1@{int(time.time()) - 7200} 2@{int(time.time())}")
        for _ in range(2):
            [notes] = notes_after_a_hang_up()
        numbers = {each.partition(b"@")[0] for each in notes.split()}
        assert numbers & {b"1", b"2"} == {b"2"} and len(numbers) > 1
