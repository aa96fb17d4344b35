"""`tfra-compat doctor`: what works here, and how to mend the rest. It builds what is missing."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator

from tfra_compat import storage_location
from tfra_compat.cli.checks.finding import PROBLEM, Finding
from tfra_compat.cli.errors import UsageError
from tfra_compat.storage_location import StorageLocation

SUMMARY = "Check the installation, build the libraries that it lacks, and run a short self-test."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if there is a problem. A note is not one."
    parser.add_argument(
        "storages",
        nargs="*",
        metavar="STORAGE",
        help="one that must work: 'gpu', 'redis', or a Redis URL, which is then contacted",
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print the findings as JSON")
    output.add_argument(
        "--print-library",
        action="store_true",
        help="print only the path of the op library, and send the findings to stderr",
    )


def execute(arguments: argparse.Namespace) -> int:
    urls = [_url(each) for each in arguments.storages if each not in ("gpu", "redis")]
    needed = {"gpu" if each == "gpu" else "redis" for each in arguments.storages}
    needed |= {"redis-tls" for url in urls if url.servers.uses_tls}
    findings = []
    for finding in _examine(needed, urls):
        findings.append(finding)
        if not arguments.json:
            print(finding, file=sys.stderr if arguments.print_library else sys.stdout, flush=True)
    is_well = all(finding.status != PROBLEM for finding in findings)
    library = next((finding.path for finding in findings if finding.check == "ops"), None)
    if arguments.json:
        checks = [dataclasses.asdict(finding) for finding in findings]
        print(json.dumps({"ok": is_well, "checks": checks}, indent=2))
    elif arguments.print_library and is_well:
        print(library)
    return 0 if is_well else 1


def _examine(needed: set[str], urls: list[StorageLocation]) -> Iterator[Finding]:
    from tfra_compat.cli.checks import examiner, host

    yield host.python()
    yield host.cpu()
    yield host.compiler()
    for finding in examiner.findings():
        yield finding.as_required() if finding.check in needed else finding
    yield from map(host.redis_server, urls)


def _url(text: str) -> StorageLocation:
    if not text.startswith("redis"):
        raise UsageError("a STORAGE is 'gpu', 'redis' or a Redis URL")
    try:
        return storage_location.parse(text)
    except ValueError as error:
        raise UsageError(str(error)) from None
