"""`tfra-compat plan`: tries the program in a sandbox, and says what the swap would do."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from tfra_compat.cli import launcher, plan_config, plan_summary, run
from tfra_compat.cli.errors import CommandError, UsageError
from tfra_compat.cli.settings import Settings
from tfra_compat.planning import findings, sandbox

SUMMARY = "Try a program with the swap, changing none of its files, and say what it would gain."

_DIFFERS, _INTERRUPTED = 1, 130
_TRAINERS = ("chief", "master", "worker")


class _NoPlan(CommandError):
    exit_code = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run.add_arguments(parser)
    add = parser.add_argument_group("the trial").add_argument
    add("--steps", type=int, default=300, metavar="N", help="training steps; the default is 300")
    add("--write-config", metavar="FILE", help="write a commented config for `run --config`")
    add(
        "--allow-network",
        action="store_true",
        help="let the program reach servers, as for its data; what it writes there is written",
    )
    add(
        "--no-sandbox",
        action="store_true",
        help="let the program really change its files; give it copies",
    )


def execute(arguments: argparse.Namespace) -> int:
    program, options = run.program_and_options(arguments)
    if arguments.steps < 1:
        raise UsageError(f"--steps must be at least 1, not {arguments.steps}")
    if not arguments.is_module and not os.path.exists(program[0]):
        raise UsageError(f"there is no script {program[0]!r}")
    taken = [program[0], arguments.config]
    for flag, path in (("--report", arguments.report), ("--write-config", arguments.write_config)):
        if path is not None:
            run.refuse_to_overwrite(flag, path, taken)
            _require_writable(flag, path)
            taken.append(path)
    command, environment = launcher.python(
        run.python_arguments(arguments, program), Settings(options, arguments.tf1, report=None)
    )
    if environment.get("TF_CONFIG"):
        environment["TF_CONFIG"] = _as_the_only_trainer(environment["TF_CONFIG"])

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        exit_code, found = _try(command, environment, arguments)
    except KeyboardInterrupt:
        return _INTERRUPTED
    if found:
        print(plan_summary.text(found))
        if arguments.report is not None:
            _write(arguments.report, json.dumps(plan_summary.report(found), indent=2) + "\n")
        if arguments.write_config is not None:
            _write(arguments.write_config, plan_config.text(found, options, arguments.tf1))
        if found.proof.verdict == findings.DIFFERENT:
            return _DIFFERS
    if exit_code and not (found and found.was_stopped):
        raise _NoPlan(_failure(exit_code, arguments))
    if not found:
        raise _NoPlan("the program ran no Session, or ended by os._exit, so there is no plan")
    return 0


def _require_writable(flag: str, path: str) -> None:
    """Now, not after the trial. An old file stays as it is until there is a new one."""
    existing = path if os.path.exists(path) else os.path.dirname(os.path.abspath(path))
    if not path or os.path.isdir(path) or not os.access(existing, os.W_OK):
        raise UsageError(f"{flag} cannot write {path!r}")


def _write(path: str, text: str) -> None:
    try:
        Path(path).write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise _NoPlan(f"cannot write {path!r}: {error.strerror}") from None


def _as_the_only_trainer(text: str) -> str:
    """The servers stay in the list, since programs make one partition for each. None is called."""
    try:
        config = json.loads(text)
        cluster = config.get("cluster", {})
        trainer = next((job for job in _TRAINERS if cluster.get(job)), None)
        sizes = {trainer: 1, "ps": len(cluster.get("ps", ()))}
    except (ValueError, AttributeError, TypeError) as error:
        raise UsageError(f"TF_CONFIG is not the JSON of a cluster: {error}") from None
    if trainer is None:
        return text
    config["cluster"] = {job: ["localhost:0"] * size for job, size in sizes.items() if size}
    config["task"] = {**config.get("task", {}), "type": trainer, "index": 0}
    return json.dumps(config)


def _try(
    command: list[str], environment: Mapping[str, str], arguments: argparse.Namespace
) -> tuple[int, findings.Findings | None]:
    with tempfile.TemporaryDirectory(prefix="tfra-compat-plan-") as folder:
        scratch = os.path.realpath(folder)
        os.mkdir(shared := os.path.join(scratch, "findings"))
        if not arguments.no_sandbox:
            named = [each.rpartition("=")[2] for each in arguments.program]
            paths = [*named, os.path.expanduser("~"), tempfile.gettempdir()]
            command = sandbox.around(command, scratch, shared, arguments.allow_network, paths)
            cut_off = "" if arguments.allow_network else ", and it has no network"
            _say(f"the program's changes to files will be thrown away{cut_off}")
        request = findings.Request(shared, arguments.steps).to_json()
        exit_code = _wait_for(command, {**environment, findings.REQUEST_VARIABLE: request})
        if (failure := Path(shared, sandbox.FAILURE_FILE)).exists():
            raise _NoPlan(
                "the program was not started, because this machine allows no sandbox that would "
                f"protect its files ({failure.read_text(encoding='utf-8')}). Give the program a "
                "copy of its model directory and of all else that it writes, and add --no-sandbox"
            )
        return exit_code, findings.load(shared)


def _wait_for(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Standard output is for the plan, so the program prints to standard error."""
    with subprocess.Popen(command, env=environment, stdout=2, start_new_session=True) as process:
        try:
            return process.wait()
        finally:
            # Also whatever it has started.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _failure(exit_code: int, arguments: argparse.Namespace) -> str:
    how = f"signal {-exit_code}" if exit_code < 0 else f"code {exit_code}"
    has_network = arguments.allow_network or arguments.no_sandbox
    hint = "" if has_network else ". If it needs a server, see --allow-network"
    return f"the program ended with {how}, so the plan covers only what came before{hint}"


def _say(message: str) -> None:
    print(f"tfra-compat plan: {message}", file=sys.stderr, flush=True)
