"""An exported lookup still runs what it waits for."""

import pytest
import tensorflow.compat.v1 as tf
from harness import distinct_rows, fresh_graph, initialized_session, table_of
from harness.exports import ServingError, as_arrays, simple_save

from tfra_compat.graph.graph import Graph
from tfra_compat.serving import stock_ops


def export_checked_lookup(folder, read):
    ids = tf.placeholder(tf.int64, [None])
    check = tf.Assert(tf.size(ids) < 3, ["too many ids"])
    rows = read(ids, lambda: tf.control_dependencies([check]))
    with initialized_session() as session:
        simple_save(session, folder / "variable", {"ids": ids}, {"rows": rows})
        with as_arrays():
            simple_save(session, folder / "arrays", {"ids": ids}, {"rows": rows})


def plain(ids, checked, parts=None):
    table = table_of(distinct_rows(5, 2), parts=parts)
    with checked():
        return tf.nn.embedding_lookup(table, ids)


def partitioned(ids, checked):
    return plain(ids, checked, parts=2)


def in_a_branch(ids, checked):
    table = table_of(distinct_rows(5, 2), parts=None)
    with checked():
        value = tf.identity(table)
    return tf.cond(tf.size(ids) > 0, lambda: tf.gather(value, ids), lambda: tf.zeros([0, 2]))


@pytest.mark.parametrize(
    ("read", "behaviour"),
    [
        (plain, {"ref_variables": True}),
        (partitioned, {"ref_variables": True}),
        (in_a_branch, {}),
        (in_a_branch, {"control_flow_v2": False}),
    ],
)
def test_an_assertion_before_a_lookup_is_served(read, behaviour, consumer, tmp_path):
    with fresh_graph({}, **behaviour):
        export_checked_lookup(tmp_path, read)
    for form in ("variable", "arrays"):
        [answer] = consumer.v1_loader(tmp_path / form, [{"ids": [1, 2]}])
        assert answer["rows"].shape == (2, 2)
        with pytest.raises(ServingError, match="too many ids"):
            consumer.v1_loader(tmp_path / form, [{"ids": [1, 2, 3]}])


def test_the_verifier_sees_an_edge_that_only_the_export_drops(monkeypatch, tmp_path):
    class Careless(stock_ops.Splicer):
        def replace(self, node, inputs, build):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Graph, "put", Graph._store)
                super().replace(node._replace(controls=()), inputs, build)

    monkeypatch.setattr(stock_ops, "Splicer", Careless)
    with fresh_graph({}), pytest.raises(AssertionError, match=r"no longer runs after .*Assert"):
        export_checked_lookup(tmp_path, plain)
