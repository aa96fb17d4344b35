"""Runs the checks that import TensorFlow in another process, so that a crash is only a finding."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import sys
import traceback
from collections.abc import Iterator

from tfra_compat.cli.checks import with_tensorflow
from tfra_compat.cli.checks.child import ANSWER, Child, NoAnswer
from tfra_compat.cli.checks.finding import PROBLEM, Finding
from tfra_compat.cli.launcher import SETTINGS_VARIABLE

# With this process's path: `-m` would prefer a tfra_compat in the current folder.
_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as e; e.report_to_parent()"


def findings() -> Iterator[Finding]:
    variables = {"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ, "PYTHONIOENCODING": "utf-8"}
    # Under `tfra-compat run`, the self-test's stock table would be swapped too.
    variables.pop(SETTINGS_VARIABLE, None)
    with Child([sys.executable, "-c", _CHILD, *sys.path], variables) as child:
        for name in with_tensorflow.CHECKS:
            try:
                finding = Finding(**child.answer(with_tensorflow.PATIENCE.get(name)))
            except NoAnswer as fate:
                yield Finding(name, PROBLEM, str(fate), with_tensorflow.remedy(name))
                return
            yield finding
            if _ends_checks(finding):
                return


def report_to_parent() -> None:
    logging.getLogger("tfra_compat").disabled = True  # The findings say it.
    for name, check in with_tensorflow.CHECKS.items():
        try:
            finding = check()
        except Exception as error:
            cause = "".join(traceback.format_exception_only(type(error), error)).strip()
            finding = Finding(name, PROBLEM, cause, with_tensorflow.remedy(name))
        print(f"\n{ANSWER}{json.dumps(dataclasses.asdict(finding))}", flush=True)
        if _ends_checks(finding):
            return


def _ends_checks(finding: Finding) -> bool:
    return finding.status == PROBLEM and finding.check in ("tensorflow", "ops")
