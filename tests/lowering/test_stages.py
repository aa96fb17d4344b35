"""Each stage of lowering, from a graph to a graph. Nothing here opens a Session."""

import collections

import pytest
import tensorflow.compat.v1 as tf
from harness import DIM, ROWS, fresh_graph, make_table, train

from tfra_compat import TableOptions
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Node
from tfra_compat.lowering import pipeline
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.core.outlook import Needs, Outlook
from tfra_compat.lowering.core.plans import Choice
from tfra_compat.lowering.decide import swapping
from tfra_compat.lowering.discover.tables import Discovery, uses_of
from tfra_compat.lowering.fuse import fusion, transfers
from tfra_compat.lowering.keys import bucket_removal, out_of_range
from tfra_compat.lowering.runtime import agreement, expiry, gpu, publishing
from tfra_compat.lowering.uses import routing, saving
from tfra_compat.options import Options
from tfra_compat.patches.user_graph import UserGraph


@pytest.fixture(autouse=True)
def marked_graph():
    with fresh_graph({}):
        yield


def model(name="table", hashed=False, **table):
    words, ids = tf.placeholder(tf.string, [None]), tf.placeholder(tf.int64, [None])
    variable = make_table(name, parts=2, **table)
    ids = tf.strings.to_hash_bucket_fast(words, ROWS, name="hash") if hashed else ids
    return train(tf.nn.embedding_lookup(variable, ids))


def stock_graph():
    graph = Graph(UserGraph(tf.get_default_graph(), Options.create()))
    for node in tf.get_default_graph().as_graph_def().node:
        graph.load(Node.parse(node))
    return graph


def before(step, outlook=None, **table_options):
    """The context that `step` is given."""
    options = Options.create(tables={"": TableOptions(**table_options)})
    earlier = pipeline.SESSION[: pipeline.SESSION.index(step)]
    return pipeline.run(Context(stock_graph(), options, outlook=outlook), earlier)


def new_ops(step, context):
    """How many ops of each type the step adds to the graph."""
    old = collections.Counter(node.op for node in context.graph.nodes.values())
    step(context)
    return collections.Counter(node.op for node in context.graph.nodes.values()) - old


def test_discovery_groups_partitions_and_slots_and_leaves_a_dense_kernel():
    ids = tf.placeholder(tf.int64, [None])
    train(tf.nn.embedding_lookup(make_table(parts=2), ids) @ make_table("kernel", [DIM, DIM]))
    context = before(swapping.swap_tables)
    [table] = Discovery(context.aliases, context.options).tables
    assert table.columns == {
        f"table/part_{shard}{slot}": shard for slot in ("", "/Adagrad") for shard in range(2)
    }


@pytest.mark.parametrize("regularize", ["all", "touched"])
def test_planning_changes_nothing(regularize):
    rows = tf.nn.embedding_lookup(table := make_table(parts=2), tf.placeholder(tf.int64, [None]))
    train(rows, penalty=sum(map(tf.nn.l2_loss, table)))
    tf.train.Saver()
    context = before(swapping.swap_tables, regularize=regularize)
    [table] = Discovery(context.aliases, context.options).tables
    table = routing.with_strategies(context.aliases, table)
    nodes, facts, uses = dict(context.source.nodes), repr(table), uses_of(context.aliases, table)
    planned = [each for planner in swapping.PLANNERS for each in planner(context, table, uses)]
    assert len(planned) > len(table.columns)
    assert context.source.nodes == context.graph.nodes == nodes
    assert repr(table) == facts
    assert not context.stored


def test_only_a_table_without_an_obstacle_is_swapped():
    ids = tf.placeholder(tf.int64, [None])
    tied = make_table("tied", parts=None)
    logits = tf.matmul(tf.gather(tied, ids), tied, transpose_b=True)
    train(logits, tf.nn.embedding_lookup(make_table(parts=2), ids))
    context = before(swapping.swap_tables)
    added = new_ops(swapping.swap_tables, context)
    assert list(context.swapped) == ["table"]
    assert "reads all its rows at every training step" in context.plans["tied"].obstacles[0].reason
    counts = [added[f"TfraCompat{op}"] for op in ("Column", "Route", "Find", "Update")]
    assert counts == [4, 1, 2, 2]
    assert context.graph["tied"] == context.source["tied"]


def test_one_op_saves_all_tables_and_the_other_variables():
    ids = tf.placeholder(tf.int64, [None])
    train(*(tf.gather(make_table(name, parts=None), ids) for name in "ab"))
    tf.train.Saver()
    context = before(saving.lower)
    saving.lower(context)
    [save] = context.graph.of_type("TfraCompatSave")
    assert set(save.attr("column_names").list.s) == {b"a", b"b", b"a/Adagrad", b"b/Adagrad"}
    assert list(save.attr("tensor_names").list.s) == [b"global_step"]


def test_a_lookup_gets_a_clone_of_the_hash_with_a_multiple_of_its_buckets():
    model(hashed=True)
    context = before(bucket_removal.remove_where_safe)
    bucket_removal.remove_where_safe(context)
    [route] = context.graph.of_type("TfraCompatRoute")
    narrow, wide = context.graph.of_type("StringToHashBucketFast")
    assert (context.wide, narrow) == ({"table"}, context.source["hash"])
    assert wide.attr("num_buckets").i == (2**63 - 1) // ROWS * ROWS
    assert route.name in context.graph.descendants([wide.name])
    assert route.name not in context.graph.descendants([narrow.name])


def test_another_graph_of_the_job_keeps_the_buckets_and_bounds_the_ids():
    model(hashed=True)
    context = before(out_of_range.lower, Outlook(lambda name: Needs("ranks them", "reads them")))
    out_of_range.lower(context)
    assert (context.wide, context.why_buckets) == (set(), {"table": "ranks them"})
    columns = context.graph.of_type("TfraCompatColumn")
    assert {column.attr("why_bounded").s for column in columns} == {b"reads them"}


@pytest.mark.parametrize(("device", "claims"), [("", 0), ("/job:ps/task:0", 1)])
def test_a_table_on_a_server_is_claimed_there(device, claims):
    with tf.device(device):
        model()
    assert new_ops(agreement.enforce, before(agreement.enforce))["TfraCompatClaim"] == claims


def test_each_update_of_an_expiring_table_waits_for_the_global_step():
    model()
    context = before(expiry.lower, expire_after_steps=5)
    assert new_ops(expiry.lower, context)["TfraCompatSetGlobalStep"] == 2
    for update in context.graph.of_type("TfraCompatUpdate"):
        assert "TfraCompatSetGlobalStep" in {context.graph[each].op for each in update.controls}


def test_a_save_is_staged_and_then_published():
    model()
    tf.train.Saver()
    context = before(publishing.lower)
    publishing.lower(context)
    [save] = context.graph.of_type("TfraCompatSave")
    assert context.graph[save.inputs[0]].op == "TfraCompatStageSave"
    assert context.graph["save/SaveV2"].op == "TfraCompatPublishSave"
    assert save.name in context.graph["save/SaveV2"].controls


@pytest.mark.parametrize("storage", ["memory", "gpu"])
def test_handles_stay_on_the_cpu_and_only_a_gpu_table_is_read_on_the_gpu(storage):
    with tf.device("/device:GPU:1"):
        model()
    context = before(gpu.lower, storage=storage)
    gpu.lower(context)
    devices = {node.op: node.device for node in context.graph.nodes.values()}
    assert devices["TfraCompatColumn"] == "/device:CPU:0"
    finds = {op: devices[op] for op in devices if op.endswith("Find")}
    on_gpu, on_cpu = {"TfraCompatGpuFind": "/device:GPU:1"}, {"TfraCompatFind": "/device:CPU:0"}
    assert finds == (on_gpu if storage == "gpu" else on_cpu)


def test_an_update_takes_over_the_sum_of_repeated_ids():
    model()
    context = before(fusion.sum_in_updates)
    fusion.sum_in_updates(context)
    updates = context.graph.of_type("TfraCompatUpdate")
    assert [node.attr("sum_duplicates").b for node in updates] == [True, True]
    assert {node.name for node in context.graph.of_type("Unique")} <= context.graph.retired


def test_the_lookups_on_one_server_share_their_messages():
    with tf.device("/job:ps/task:0"):
        tables = [make_table(name, parts=None) for name in "ab"]
    with tf.device("/job:worker/task:0"):
        ids = [tf.placeholder(tf.int64, [None]) for _ in tables]
        tf.add(*map(tf.nn.embedding_lookup, tables, ids))
    added = new_ops(transfers.pack, before(transfers.pack))
    # The ids one way, and the rows back.
    assert added["TfraCompatPackMessage"] == added["TfraCompatUnpackMessage"] == 2


@pytest.mark.parametrize("wide", [False, True])
def test_an_export_swaps_what_was_saved_with_the_keys_that_it_was_saved_with(wide):
    words = tf.placeholder(tf.string, [None])
    for name in ("saved", "other"):
        tf.gather(make_table(name, parts=None), tf.strings.to_hash_bucket_fast(words, ROWS))
    saved = {"saved": Choice("", wide, frozenset(["saved"]))}
    graph = pipeline.lower_for_export(stock_graph(), Options.create(), saved)
    [column] = graph.of_type("TfraCompatColumn")
    assert (column.name, column.attr("wide").b) == ("saved", wide)


def test_the_dump_has_the_graph_after_each_pass(tmp_path, monkeypatch):
    model()
    monkeypatch.setenv("TFRA_COMPAT_DUMP", str(tmp_path / "new folder"))
    pipeline.run(Context(stock_graph(), Options.create()), pipeline.SESSION[:2])
    files = sorted(tmp_path.glob("new folder/*/*"))
    names = ["00-source", "01-swapping.swap_tables", "02-table_calls.refuse_on_static"]
    assert [file.stem for file in files] == names
    assert ["TfraCompatFind" in file.read_text() for file in files] == [False, True, True]
