"""Which certificate a server must show when a sentinel or a cluster has named it."""

import types
import uuid
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf
from harness import redis_proxy, redis_servers
from harness.redis_jobs import Job
from harness.redis_servers import HOST

from tfra_compat import storage_location
from tfra_compat.cli import redis_summary
from tfra_compat.cli.errors import CommandError

NAME = "localhost"
SUBJECTS = {
    "name": f"DNS:{NAME}",
    "address": f"IP:{HOST}",
    "both": f"DNS:{NAME},IP:{HOST}",
    "other": "DNS:elsewhere.invalid",
    "untrusted": f"DNS:{NAME},IP:{HOST}",
}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    pairs = {name: redis_servers.certificate(folder, name, each) for name, each in SUBJECTS.items()}
    trusted = (Path(cert).read_text() for name, (cert, _) in pairs.items() if name != "untrusted")
    (folder / "ca").write_text("".join(trusted))
    return types.SimpleNamespace(ca=str(folder / "ca"), **pairs)


def tls_config(server, pair):
    server.tls_port = server.reserve_port()
    files = [f"tls-cert-file {pair[0]}", f"tls-key-file {pair[1]}"]
    return [f"tls-port {server.tls_port}", *files, "tls-auth-clients no"]


def show(server, pair):
    server.client.config_set("tls-cert-file", pair[0], "tls-key-file", pair[1])


def assert_works(url):
    with Job(url, None) as job:
        assert list(job.initialize().train([3]).contents()) == [3]
    redis_summary.ping(location := storage_location.parse(url))
    assert [table.rows for table in redis_summary.summarize(location)] == [1]


def assert_refused(url, message):
    with Job(url, None) as job, pytest.raises(tf.errors.PermissionDeniedError, match=message):
        job.initialize()
    with pytest.raises(CommandError, match="certificate verify failed"):
        redis_summary.ping(storage_location.parse(url))


@pytest.fixture(scope="module")
def watched(certificates):
    """The sentinel knows one master by its address as `rows`, and by its name as `named`."""
    greetings = []

    def watch():
        def request(data):
            if data.startswith(b"\x16\x03\x01"):
                greetings.append(data)
            return True

        return request, lambda _: True

    with redis_servers.Server() as master:
        master.config += tls_config(master, certificates.both)
        master.start()
        with (
            redis_proxy.proxy(types.SimpleNamespace(port=master.tls_port), watch) as port,
            redis_servers.sentinel_of(port) as sentinel,
        ):
            sentinel.config += tls_config(sentinel, certificates.both)
            sentinel.config += [
                f"sentinel {verb}-hostnames yes" for verb in ("resolve", "announce")
            ]
            sentinel.config += [f"sentinel monitor named {NAME} {port} 1"]
            sentinel.start()

            def url(host, known_as):
                settings = {"ca": certificates.ca, "namespace": uuid.uuid4().hex}
                ports = [sentinel.tls_port]
                return redis_servers.url(
                    "rediss+sentinel", ports, host=host, master=known_as, **settings
                )

            yield types.SimpleNamespace(master=master, url=url, greetings=greetings)


@pytest.mark.parametrize(
    ("host", "known_as", "shown"),
    [(NAME, "rows", "name"), (NAME, "rows", "address"), (HOST, "named", "name")],
)
def test_a_master_shows_the_urls_name_or_its_own(watched, certificates, host, known_as, shown):
    show(watched.master, getattr(certificates, shown))
    watched.greetings.clear()
    assert_works(watched.url(host, known_as))
    # The name goes out in the clear, as SNI.
    assert NAME.encode() in watched.greetings[0]


@pytest.mark.parametrize(
    ("host", "shown", "message"),
    [
        (NAME, "other", f"mismatch. Its certificate must name {HOST} or {NAME}"),
        (NAME, "untrusted", "self.signed certificate"),
        (HOST, "name", "mismatch"),
    ],
)
def test_no_other_certificate_will_do(watched, certificates, host, shown, message):
    show(watched.master, getattr(certificates, shown))
    assert_refused(watched.url(host, "rows"), message)


def test_a_cluster_that_announces_addresses_and_has_a_certificate_for_its_name(certificates):
    def config_of(node):
        trust = [f"tls-ca-cert-file {certificates.ca}", "tls-cluster yes"]
        return [*tls_config(node, certificates.name), *trust, f"cluster-announce-ip {HOST}"]

    with redis_servers.cluster(1, config_of) as cluster:
        [node] = cluster.nodes
        url = redis_servers.url("rediss+cluster", [node.tls_port], host=NAME, ca=certificates.ca)
        assert_works(url)
        # A server that the URL names must show that very name.
        both = url.replace(NAME, f"{HOST}:{node.tls_port},{NAME}", 1)
        assert_refused(both, "mismatch")
