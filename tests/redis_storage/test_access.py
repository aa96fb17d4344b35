"""The storage option, passwords and TLS."""

import dataclasses
import pickle
from urllib.parse import quote

import pytest
import tensorflow.compat.v1 as tf
from harness import redis_servers, tracing
from harness.redis_jobs import Job
from harness.redis_servers import certificate

import tfra_compat
from tfra_compat import TableOptions
from tfra_compat.cli import config
from tfra_compat.cli.errors import UsageError
from tfra_compat.native import storages

# It shows whether it is encoded or not.
SECRET = "swordfish"
PASSWORD = f"{SECRET}@/ ?#%:é"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("disk", "must be 'memory', 'gpu' or a URL"),
        (f"http://:{SECRET}@host", "must be 'memory', 'gpu' or a URL"),
        (f"redis://:{SECRET}/x@host", "Percent-encode"),
        (f"redis://:1?{SECRET}@host", "Percent-encode"),
        (f"redis://:{SECRET}@host/zero", "a URL of the form"),
        ("redis://", "a URL of the form"),
        (f"redis://host?password={SECRET}", "takes only the settings"),
        ("redis://host:70000", "a port must be"),
        ("redis://a,b", "several hosts"),
        ("redis+cluster://a,b/1", "only database 0"),
        ("redis+sentinel://a", "master=NAME"),
        ("redis://a?timeout_ms=0", "positive number"),
        ("redis://a?cache_mb=-1", "number of megabytes"),
        ("redis://a?mode=own&mode=read", "given once"),
        ("redis://a?ca=x", "need rediss://"),
        ("rediss://a?cert=x", "go together"),
        (f"redis://:{SECRET}@a?password_env=X", "not both"),
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(url, message):
    with pytest.raises(ValueError, match=message) as caught:
        TableOptions(storage=url)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    "option",
    [{"admit_after": 2}, {"export_dtype": "int8"}],
    ids=lambda option: next(iter(option)),
)
def test_options_that_redis_cannot_honour_are_refused_by_name(option):
    with pytest.raises(ValueError, match=f"cannot honour {next(iter(option))}"):
        TableOptions(storage="redis://host", **option)


@pytest.mark.parametrize(
    ("url", "servers"),
    [
        ("redis://a", ("", [("a", 6379)], 0, "", False)),
        ("rediss://m%40e:x@[::1]:7/2", ("", [("::1", 7)], 2, "m@e", True)),
        ("redis+cluster://a:7,[::2]/", ("cluster", [("a", 7), ("::2", 6379)], 0, "", False)),
        ("redis+sentinel://a,b:7?master=m", ("sentinel", [("a", 26379), ("b", 7)], 0, "", False)),
    ],
)
def test_the_servers_of_a_url(url, servers):
    assert TableOptions(storage=url).storage.servers == servers


def test_options_keep_the_password_without_showing_it():
    options = TableOptions(storage=f"rediss://me:{quote(PASSWORD, safe='')}@[::1]:1/2?mode=read")
    for each in (options, dataclasses.replace(options), pickle.loads(pickle.dumps(options))):
        assert each.storage == "rediss://me@[::1]:1/2?mode=read"
        assert each.storage.password == PASSWORD
        assert SECRET not in repr(each)


@pytest.mark.parametrize("text", ['[tables.a]\nstorage = "{}', 'tables = "{}"', 'tables.a = "{}"'])
def test_a_url_in_the_wrong_place_is_not_repeated(text, tmp_path):
    url = f"redis://:{SECRET}@host"
    (tmp_path / "config").write_text(text.format(url) + "\n")
    with pytest.raises(UsageError, match=r"redis://\.\.\."):
        config.load(str(tmp_path / "config"))
    with pytest.raises(TypeError, match=r"redis://\.\.\."):
        tfra_compat.install(tables={"a": url})


def test_without_the_library_install_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr(storages, "REDIS_LIBRARY", tmp_path / "_redis.so")
    with pytest.raises(ImportError, match="libhiredis-dev"):
        tfra_compat.install(tables={"": TableOptions(storage="redis://host")})


@pytest.fixture(scope="module")
def guarded():
    with redis_servers.standalone() as server:
        for user in ("writer", "other", "third"):
            rules = ["on", f">{PASSWORD}", "~tfra_compat:*", "+@all"]
            server.client.execute_command("ACL SETUSER", user, *rules)
        server.client.execute_command("ACL SETUSER", "reader", *rules[:3], "+hmget", "+hgetall")
        server.client.config_set("requirepass", "another")
        yield server


def denied(message):
    return pytest.raises(tf.errors.PermissionDeniedError, match=message)


def test_a_password_reaches_nothing_but_redis(guarded, tmp_path, capfd):
    password = quote(PASSWORD, safe="")
    with Job(guarded.url(login=f"writer:{password}")) as job:
        job.initialize().train().save(tmp_path / "model")
        job.export(tmp_path / "export")
        trace = tracing()
        rows = job.session.run(job.rows, {job.ids: [1]}, **trace)
        assert f"writer@{redis_servers.HOST}" in str(trace["run_metadata"])
        shown = [str(trace["run_metadata"]), repr(tfra_compat.explain(job.graph))]
    with Job(guarded.url(login=f"reader:{password}", mode="read")) as reader:
        assert (reader.find([1]) == rows).all()
    with Job(guarded.url(login=f"other:{SECRET}")) as job, denied("does not accept") as caught:
        job.initialize()
    shown += [str(caught.value), *capfd.readouterr()]
    shown += [str(path.read_bytes()) for path in tmp_path.rglob("*") if path.is_file()]
    assert not [text for text in shown if SECRET in text]


def test_a_password_from_the_environment(guarded, monkeypatch):
    monkeypatch.delenv("TFRA_COMPAT_REDIS_PASSWORD", raising=False)
    with Job(guarded.url(namespace="a")) as job:
        with denied("needs a password"):
            job.initialize()
        monkeypatch.setenv("TFRA_COMPAT_REDIS_PASSWORD", "another")
        job.initialize().train()
    with Job(guarded.url(login="third", namespace="b", password_env="ROWS_PASSWORD")) as job:
        with denied("password_env names is not set"):
            job.initialize()
        monkeypatch.setenv("ROWS_PASSWORD", PASSWORD)
        job.initialize().train()


def test_tls_checks_both_ends(tmp_path):
    cert, key = certificate(tmp_path, "redis", f"IP:{redis_servers.HOST}")
    elsewhere, its_key = certificate(tmp_path, "elsewhere", "DNS:elsewhere.invalid")
    with redis_servers.Server() as server:
        port = server.reserve_port()
        server.config += [f"tls-port {port}", f"tls-cert-file {cert}", f"tls-key-file {key}"]
        server.config += [f"tls-ca-cert-file {cert}"]
        server.start()

        def job(**settings):
            return Job(redis_servers.url("rediss", [port], **settings), None)

        many = range(20_000)
        assert len(job(ca=cert, cert=cert, key=key).initialize().train(many).contents()) == 20_000
        with denied("TLS .* self.signed certificate"):
            job(ca=elsewhere, cert=cert, key=key).initialize()
        with denied("reading the file of ca="):
            job(ca=str(tmp_path / "missing")).initialize()
        server.client.config_set("tls-cert-file", elsewhere, "tls-key-file", its_key)
        with denied("TLS .* mismatch"):
            job(ca=elsewhere, cert=cert, key=key, namespace="b").initialize()
