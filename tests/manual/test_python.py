"""The pages whose examples are Python and config files, run in this process."""

import numpy as np
import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf
from harness import assert_decisions, fresh_graph, initialized_session, make_table, train
from harness.exports import simple_save
from manual.pages import examples

import tfra_compat
from tfra_compat.checkpoints import draw_rows
from tfra_compat.cli import config
from tfra_compat.lowering.decide import swapping


@pytest.fixture
def options_in(tmp_path):
    def load(block):
        assert block.language == "toml"
        (tmp_path / "tables.toml").write_text(block.text)
        return config.install_arguments(config.load(str(tmp_path / "tables.toml")))

    return load


def test_options(options_in):
    config_file, program, output, by_value = examples("options.md")
    with fresh_graph(options_in(config_file)):
        ids = tf.placeholder(tf.int64, [None])
        names = ["user_id_7", "a_X_b", "day", "item_bias", "frozen/words"]
        rows = [tf.nn.embedding_lookup(make_table(names[0]), ids)]
        rows += [tf.nn.embedding_lookup(make_table(name, [9, 2]), ids % 9) for name in names[1:]]
        static = dict.fromkeys(names[3:], "exclude=")
        assert_decisions(["user_id_7", "day"], static, collision_free=["a_X_b"])
        with initialized_session() as session:
            assert session.run(rows[0], {ids: [-5]}).any()

    with fresh_graph():
        assert program.execute()["printed"] == output.text
        by_value.execute(tf=tf, tfra_compat=tfra_compat)


def test_policies(options_in):
    (config_file,) = examples("policies.md")
    with fresh_graph(options_in(config_file)):
        table = make_table("item_id")
        step, size = train(tf.nn.embedding_lookup(table, [4])), tfra_compat.table(table).size()
        with initialized_session() as session:
            assert [session.run(step) and session.run(size) for _ in range(3)] == [0, 0, 1]


def test_serving(tmp_path):
    (smaller,) = examples("serving.md")
    (index,) = examples("export-format.md")
    written = {3: 0.5, 10**12: -2.0, 77: 8.0}
    with fresh_graph():
        smaller.execute(tfra_compat=tfra_compat)
        ids, table = tf.placeholder(tf.int64, [None]), make_table("user_embeddings", [9, 1])
        rows = tf.nn.embedding_lookup(table, ids)
        write = tfra_compat.table(table).upsert([*written], [[each] for each in written.values()])
        with initialized_session() as session:
            session.run(write)
            simple_save(session, tmp_path / "export", {"ids": ids}, {"rows": rows})

    reader = tf.train.load_checkpoint(str(tmp_path / "export/variables/variables"))
    pilots, entries, scales = (
        reader.get_tensor(f"user_embeddings/.SERVING/{name}").ravel().view(dtype)
        for name, dtype in [("own_pilots", "<i8"), ("own_entries", "<i8"), ("scales", "<f4")]
    )
    entries = entries.reshape(-1, 2)
    layout = {"pilots": pilots, "entries": entries, "buckets": len(pilots), "slots": len(entries)}
    for key, value in written.items():
        found = index.execute(key=key, **layout)
        assert found["stored_key"] == key
        assert scales[found["position"]] == pytest.approx(abs(value) / 127)


def test_gpu():
    (install,) = examples("gpu.md")
    with fresh_graph():
        install.execute(tfra_compat=tfra_compat)
        tf.nn.embedding_lookup(make_table("embedding"), [1])
        # With no GPU, the table says what is missing. tests/gpu runs it on a stand-in.
        session = tf.Session(config=tf.ConfigProto(device_count={"GPU": 0}))
        with (
            session,
            pytest.raises(tf.errors.UnimplementedError, match=r"'embedding'.*(GPU|NVIDIA)"),
        ):
            session.run(tf.global_variables_initializer())


def test_dynamic_embedding():
    in_a_graph, in_keras = examples("dynamic-embedding.md")
    try:
        assert in_a_graph.execute()["printed"] and in_keras.execute()["printed"]
    finally:
        tf2.keras.backend.clear_session()


def test_checkpoint_format():
    (pool_function,) = examples("checkpoint-format.md")
    for bits, row in [(1, 0), (5, 77), (12, 2**47 - 1)]:
        pool = np.arange(2**bits)
        drawn = [pool_function.execute(r=row, j=j, b=bits, pool=pool)["element"] for j in range(6)]
        assert drawn == draw_rows(pool, [row], [6])[0].tolist()


def test_architecture(monkeypatch):
    (lowering_pass,) = examples("architecture.md")
    with fresh_graph({}):
        table = make_table(shape=[9, 1], parts=None)
        train(tf.nn.embedding_lookup(table, tf.strings.to_hash_bucket_fast(["ann"], 9)))
        check = tf.debugging.check_numerics(table, "a bad row")
        spoil = tfra_compat.table(table).upsert([10**12], [[np.nan]])
        assert_decisions(["table"])

        planners = (*swapping.PLANNERS, lowering_pass.execute()["plan"])
        monkeypatch.setattr(swapping, "PLANNERS", planners)
        assert_decisions(collision_free=["table"])
        with initialized_session() as session:
            session.run(check.op)
            session.run(spoil)
            with pytest.raises(tf.errors.InvalidArgumentError, match="a bad row"):
                session.run(check.op)
            with pytest.raises(ValueError, match="checks only the written rows"):
                session.run(check)
