import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import redis_servers

from tfra_compat import cli, native
from tfra_compat.cli.checks import examiner, host, trial
from tfra_compat.cli.checks.finding import Finding

PASSWORD = "op@n sesame"


def doctor(folder, *arguments, prelude="pass", **variables):
    """A `tensorflow.py` in the folder hides the real one."""
    program = f"import sys; {prelude}; from tfra_compat import cli; sys.exit(cli.main())"
    return subprocess.run(
        [sys.executable, "-c", program, "doctor", *arguments],
        cwd=folder,
        env={**os.environ, "NVCC": "none", "TFRA_COMPAT_CACHE": str(folder / "cache"), **variables},
        capture_output=True,
        text=True,
        timeout=600,
    )


def checks_of(result):
    return {check["check"]: check for check in json.loads(result.stdout)["checks"]}


def test_a_sound_installation_passes_and_gives_the_librarys_path(tmp_path):
    result = doctor(tmp_path, "--print-library", "redis")
    assert result.returncode == 0, result.stderr
    assert Path(result.stdout.removesuffix("\n")).read_bytes() == native.LIBRARY.read_bytes()
    passed = {line.split()[1] for line in result.stderr.splitlines() if line.startswith("ok")}
    assert passed >= {"python", "compiler", "tensorflow", "estimator", "ops", "redis", "self-test"}


@pytest.mark.parametrize(
    ("source", "detail"),
    [
        ("import os, signal; os.kill(os.getpid(), signal.SIGKILL)", "killed by signal 9"),
        (
            "import os; os.write(2, b'no AVX \\xff\\n'); os._exit(0)",
            "status 0 in this check\nno AVX",
        ),
        ("raise ImportError('libcudart is absent')", "ImportError: libcudart is absent"),
    ],
)
def test_a_tensorflow_that_does_not_import_is_a_finding(tmp_path, source, detail):
    (tmp_path / "tensorflow.py").write_text(source)
    result = doctor(tmp_path, "--json")
    checks = checks_of(result)
    assert (result.returncode, list(checks)) == (1, ["python", "cpu", "compiler", "tensorflow"])
    assert detail in checks["tensorflow"]["detail"]
    assert "pip check" in checks["tensorflow"]["remedy"]


def test_with_no_tensorflow_it_says_what_to_install_and_prints_no_path(tmp_path):
    hide = "import tfra_compat; sys.path[:] = [p for p in sys.path if 'site-packages' not in p]"
    result = doctor(tmp_path, "--print-library", prelude=hide)
    assert (result.returncode, result.stdout) == (1, "")
    assert "pip install 'tfra-compat[tensorflow]'" in result.stderr


def test_the_self_test_notices_a_table_left_static_and_a_wrong_number(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tfra_compat.install", lambda: None)
        assert trial.find_fault() == "the table was not swapped"
    stock, steps = trial._train, iter([10, 9])
    monkeypatch.setattr(trial, "_train", lambda: stock(next(steps)))
    assert "rows differ from stock" in trial.find_fault()


@pytest.mark.parametrize(
    ("machine", "features", "status", "detail"),
    [
        ("x86_64", "avx avx2 mmx", "ok", "x86_64, avx avx2. Tables use AVX2"),
        ("x86_64", "avx", "note", "x86_64, avx. Without AVX2, tables are slower"),
        ("x86_64", "sse4_2", "note", "x86_64, sse4_2. TensorFlow's own wheels crash without AVX"),
        ("aarch64", "fp asimd", "ok", "aarch64, asimd"),
    ],
)
def test_cpus(machine, features, status, detail):
    finding = host.judge_cpu(machine, set(features.split()))
    assert (finding.status, finding.detail) == (status, detail)


@pytest.fixture
def ask(monkeypatch, capsys):
    """Runs the command as if the library for Redis were there, and none for a GPU."""
    findings = [Finding("redis", "ok", "loads"), Finding("gpu", "note", "is not built")]
    monkeypatch.setattr(examiner, "findings", lambda: findings)

    def run(*arguments):
        try:
            status = cli.main(["doctor", *arguments])
        except SystemExit as stop:
            status = stop.code
        output = "".join(capsys.readouterr())
        assert "sesame" not in output
        return status, output

    return run


def test_a_missing_storage_is_a_problem_only_if_it_is_named(ask):
    assert [ask(*names)[0] for names in ([], ["redis"], ["gpu"], ["disk"])] == [0, 0, 1, 2]


def test_only_a_redis_that_is_named_is_contacted_and_no_password_is_shown(ask):
    with redis_servers.standalone() as server:
        url = f"redis://user:op%40n%20sesame@127.0.0.1:{server.port}"
        connections = server.client.info()["total_connections_received"]
        ask("redis")
        assert server.client.info()["total_connections_received"] == connections
        status, output = ask(url)
        assert status == 1 and "does not accept the user and password" in output
        server.client.execute_command("ACL SETUSER", "user", "on", f">{PASSWORD}", "+hmget")
        status, output = ask(url)
        assert status == 0 and f"redis://user@127.0.0.1:{server.port} answers" in output
        server.kill()
        assert ask(url, "--json")[0] == 1
        for mistake in (f"--redis={url}", f"{url}?colour=red", f"x{url}"):
            assert ask(mistake)[0] == 2
    with redis_servers.standalone('rename-command AUTH ""') as server:
        assert ask(f"redis://:sesame@127.0.0.1:{server.port}")[0] == 1
