"""Runs the checks that import TensorFlow in another process, so that a crash is only a finding."""

from __future__ import annotations

import collections
import dataclasses
import json
import logging
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Iterator

from tfra_compat.cli.checks import with_tensorflow
from tfra_compat.cli.checks.finding import PROBLEM, Finding
from tfra_compat.cli.launcher import SETTINGS_VARIABLE

# With this process's path: `-m` would prefer a tfra_compat in the current folder.
_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as e; e.report_to_parent()"
_FINDING = "Finding for the doctor: "
_ANNOUNCEMENT = "tfra_compat: "
_LAST_LINES = 5


def findings() -> Iterator[Finding]:
    variables = {"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ, "PYTHONIOENCODING": "utf-8"}
    # Under `tfra-compat run`, the self-test's stock table would be swapped too.
    variables.pop(SETTINGS_VARIABLE, None)
    remaining = list(with_tensorflow.CHECKS)
    output: collections.deque[str] = collections.deque(maxlen=_LAST_LINES)
    with subprocess.Popen(
        [sys.executable, "-c", _CHILD, *sys.path],
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as child:
        for line in child.stdout or ():
            if line.startswith(_FINDING):
                finding = Finding(**json.loads(line.removeprefix(_FINDING)))
                remaining = [] if _ends_checks(finding) else remaining[1:]
                output.clear()
                yield finding
            elif line.startswith(_ANNOUNCEMENT):
                print(line, end="", file=sys.stderr, flush=True)
            elif line.strip():
                output.append(line.rstrip())
    if remaining:
        detail = "\n".join([f"the process {_fate(child.returncode)} in this check", *output])
        yield Finding(remaining[0], PROBLEM, detail, with_tensorflow.remedy(remaining[0]))


def report_to_parent() -> None:
    logging.getLogger("tfra_compat").disabled = True  # The findings say it.
    for name, check in with_tensorflow.CHECKS.items():
        try:
            finding = check()
        except Exception as error:
            cause = "".join(traceback.format_exception_only(type(error), error)).strip()
            finding = Finding(name, PROBLEM, cause, with_tensorflow.remedy(name))
        print(f"\n{_FINDING}{json.dumps(dataclasses.asdict(finding))}", flush=True)
        if _ends_checks(finding):
            return


def _ends_checks(finding: Finding) -> bool:
    return finding.status == PROBLEM and finding.check in ("tensorflow", "ops")


def _fate(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"
