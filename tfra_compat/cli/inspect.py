"""`tfra-compat inspect`: what a checkpoint holds, and whether it is whole."""

from __future__ import annotations

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING

from tfra_compat import storage_location
from tfra_compat.cli import checkpoint_command, redis_summary
from tfra_compat.cli.columns import aligned
from tfra_compat.cli.errors import UsageError

if TYPE_CHECKING:
    from tfra_compat.checkpoints.summary import TableSummary

SUMMARY = "List the tables of a checkpoint, and verify every checksum."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = f"{checkpoint_command.SOURCE_HELP}; or a Redis URL, for the tables that are live there"
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help=source)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def execute(arguments: argparse.Namespace) -> int:
    if storage_location.is_url(arguments.checkpoint):
        return _inspect_redis(arguments)
    with checkpoint_command.opened(arguments.checkpoint) as checkpoint:
        from tfra_compat.checkpoints import summary
        from tfra_compat.checkpoints.saved_table import ARRAY_MARKER

        tables = summary.summarize(checkpoint, checkpoint_command.show_progress)
    prefix = checkpoint.prefix
    static = [name for name in checkpoint.static_names if ARRAY_MARKER not in name]
    if arguments.json:
        records = [dataclasses.asdict(table) for table in tables]
        print(json.dumps({"checkpoint": prefix, "tables": records, "static": static}, indent=2))
        return 0
    print(f"{prefix}\ntables: {len(tables)}, static variables: {len(static)}, all checksums match")
    if tables:
        heading = ["table", "declared", "keys", "shards", "rows", "bytes", "slots"]
        print("\n" + aligned([heading, *map(_cells, tables)]))
    if tables and all(table.form == "stock" for table in tables):
        print("\nStock TensorFlow reads this checkpoint as it is.")
    if any(table.bases for table in tables):
        print("\nThis save is incremental. It needs:")
        print("\n".join(f"  {base}.*" for table in tables for base in table.bases))
    return 0


def _inspect_redis(arguments: argparse.Namespace) -> int:
    try:
        location = storage_location.parse(arguments.checkpoint)
    except ValueError as error:
        raise UsageError(str(error)) from None
    tables = redis_summary.summarize(location)
    if arguments.json:
        records = [dataclasses.asdict(table) for table in tables]
        print(json.dumps({"storage": location, "tables": records}, indent=2))
        return 0
    print(f"{location}\ntables: {len(tables)}")
    lines = [
        [t.name, t.declared, str(t.shards), f"{t.rows:,}", str(t.drafts), ", ".join(t.slots) or "-"]
        for t in tables
    ]
    if tables:
        print("\n" + aligned([["table", "declared", "shards", "rows", "drafts", "slots"], *lines]))
    return 0


def _cells(table: TableSummary) -> list[str]:
    return [
        table.name,
        f"{table.dtype} {list(table.shape)}",
        table.key_mode,
        f"{table.shards} {table.strategy}" if table.shards > 1 else "1",
        f"{table.rows:,}" + (f" + {table.bucket_rows:,} buckets" if table.bucket_rows else ""),
        f"{table.bytes:,}",
        ", ".join(slot.rpartition(table.name + "/")[2] for slot in table.slots) or "-",
    ]
