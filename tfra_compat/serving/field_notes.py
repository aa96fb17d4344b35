"""Notes in an export how values reach each table, which its stock lookups no longer show.

They are a collection of each meta graph, and only `tfra-compat rows` reads them.
"""

from __future__ import annotations

import json
from collections.abc import Collection

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import value_fields
from tfra_compat.checkpoints.value_fields import ValueField
from tfra_compat.internals import parse_saved_model
from tfra_compat.lowering import saved_values
from tfra_compat.serving import meta_graph

COLLECTION = "tfra_compat_fields"


def add(source: tf.MetaGraphDef, tables: Collection[str], exported: tf.MetaGraphDef) -> None:
    if fields := saved_values.fields(meta_graph.read(source), tables):
        exported.collection_def[COLLECTION].bytes_list.value[:] = [json.dumps(fields).encode()]


def read(export: str, table: str) -> list[ValueField] | None:
    """From the meta graph that serves, or else from the first that looks the table up."""
    metas = parse_saved_model(export).meta_graphs
    for meta in sorted(metas, key=lambda x: tf.saved_model.SERVING not in x.meta_info_def.tags):
        for notes in meta.collection_def[COLLECTION].bytes_list.value:
            if listed := json.loads(notes).get(table):
                return list(map(value_fields.from_json, listed))
    return None
