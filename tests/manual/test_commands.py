"""The pages whose examples are typed into a terminal."""

import json
import re
import shutil
import socket
import subprocess

import numpy as np
import tensorflow.compat.v1 as tf
from cluster.tasks import free_cluster
from harness import fresh_graph, initialized_session, redis_servers
from harness.exports import nodes_of
from manual.pages import ROOT, code_in, examples, table_under

import tfra_compat
from tfra_compat import knowledge_bank as kb
from tfra_compat import native

# Stands for `train.py` on the pages that show none. It saves twice, the second time at step 900.
TRAIN = """
    import os
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        words = tf.placeholder(tf.string, [None])
        ids = tf.strings.to_hash_bucket_fast(words, 10)
        tables = [tf.get_variable(name, [10, 8]) for name in ("users", "users_bias")]
        loss = tf.nn.l2_loss(sum(tf.nn.embedding_lookup(table, ids) for table in tables))
        step, saver = tf.train.GradientDescentOptimizer(0.1).minimize(loss), tf.train.Saver()
        session.run(tf.global_variables_initializer())
        for number, count in [(1, 3000), (900, 5)]:
            session.run(step, {words: list(map(str, range(count)))})
            saver.save(session, os.path.abspath("model/model.ckpt"), number, write_meta_graph=False)
"""


def records_in(report):
    return {each["name"]: each["dynamic"] for each in json.loads(report.read_text())["tables"]}


def test_readme(terminal):
    (run,) = examples("README.md")
    program = """
        import tensorflow.compat.v1 as tf

        tf.disable_eager_execution()
        users, items, words = (tf.get_variable(n, [9, 2]) for n in ("users", "items", "words"))
        rows = tf.nn.embedding_lookup(users, tf.strings.to_hash_bucket_fast(["ann"], 9))
        rows += tf.nn.embedding_lookup(items, [1]) + tf.nn.embedding_lookup(words, [2])
        logits = tf.matmul(rows, words, transpose_b=True, name="logits")
        tf.train.AdagradOptimizer(0.1).minimize(tf.nn.l2_loss(logits))
        tf.Session().run(tf.global_variables_initializer())
    """
    terminal.write("train.py", "\n" * 33 + program)
    terminal.run(run.replacing("/app", terminal.folder))


def test_command_line(terminal, plain_terminal):
    run, interpreter_flags, inspect, convert, rows, forget = examples("command-line.md")
    folder = terminal.folder
    for script in ("train.py", "trainer/task.py"):
        terminal.write(script, TRAIN)
    assert re.findall("swapped . of 2", terminal.run(run)) == ["swapped 2 of 2", "swapped 1 of 2"]
    assert records_in(folder / "report.json") == {"users": True, "users_bias": False}

    output = terminal.run(inspect)
    assert "3,000" in output
    (table,) = json.loads(output[output.index("{") :])["tables"]
    documented = [
        name for row in table_under("command-line.md", "`inspect`") for name in code_in(row[0])
    ]
    assert sorted(documented) == sorted(table)

    terminal.run(convert)
    assert tf.train.load_variable(folder / "static", "users").shape == (10, 8)
    assert tf.train.load_variable(folder / "averaged", "users").shape == (10, 8)
    assert np.load(folder / "rows.npz")["users/rows"].shape == (3000, 8)

    terminal.write("users.txt", "5\n17\n")
    assert re.search("^17\town\t.*\nnever-seen\tinitial\t", terminal.run(rows), re.MULTILINE)
    assert np.load(folder / "users.npz")["rows"].shape == (2, 8)
    terminal.run(forget)

    terminal.write("train.py", "import sys; print('ran with', sys._xoptions)")
    output = plain_terminal.run(interpreter_flags, typed="continue\nquit\n")
    assert "ran with {'faulthandler': True}" in output and "(Pdb) ran with {}" in output


def test_checkpoints(terminal, monkeypatch):
    from_tfra, incremental = examples("checkpoints.md")
    terminal.write("train.py", TRAIN)
    terminal.run(incremental)
    sizes = [
        next(terminal.folder.glob(f"model/{name}.data*")).stat().st_size
        for name in ("*-900", "tfra_compat_bases/*")
    ]
    assert sizes[0] < sizes[1] / 10

    shutil.rmtree(terminal.folder / "model")
    shutil.copytree(
        ROOT / "tests/checkpoints/data/tfra/tensors_adam", terminal.folder / "tfra_model"
    )
    expected = json.loads((terminal.folder / "tfra_model/expected.json").read_text())
    monkeypatch.chdir(terminal.folder)

    def model_fn(features, mode):
        rows = tf.nn.embedding_lookup(tf.get_variable("model/items", [23, 3]), features)
        return tf.estimator.EstimatorSpec(
            mode,
            predictions=rows,
            loss=tf.constant(0.0),
            train_op=tf.train.get_global_step().assign_add(1),
        )

    def input_fn():
        return tf.data.Dataset.from_tensors(np.int64(expected["ids"]))

    with fresh_graph({"strict": True}):
        estimator = from_tfra.execute(tf=tf, model_fn=model_fn)["estimator"]
        rows = list(estimator.train(input_fn, steps=1).predict(input_fn))
    np.testing.assert_array_equal(rows, np.float32(expected["rows"]))


def test_clusters(terminal):
    (job,) = examples("clusters.md")
    cluster = free_cluster(chief=1, ps=1)
    job = job.replacing("localhost:2222", *cluster["chief"]).replacing(
        "localhost:2223", *cluster["ps"]
    )
    (terminal.folder / "estimator_demos").symlink_to(ROOT / "estimator_demos")
    assert "each hashed value gets its own row" in terminal.run(job)
    assert "/job:ps" in (terminal.folder / "model/graph.pbtxt").read_text()
    assert re.search(r"hashes +1 +2,000\b", terminal.bash("tfra-compat inspect model"))


def test_tf1(terminal):
    run, from_python = examples("tf1.md")
    (terminal.folder / "estimator_demos").symlink_to(ROOT / "estimator_demos")
    output = terminal.run(run)
    assert "swapped 1 of 1" in output and float(re.search(r"^auc (.*)", output, re.M)[1]) > 0.6

    legacy = """
import tensorflow as tf
tf.contrib.layers.embed_sequence([[1]], 10, 2)
print(tf.__version__, [record.dynamic for record in tfra_compat.explain()])
"""
    terminal.write("legacy.py", from_python.text + legacy)
    assert "1.15.5 [True]" in terminal.bash("python legacy.py")


def test_redis(terminal):
    # tests/redis_storage/test_reader.py runs the block that makes a user.
    install, urls, _, serve, inspect, delete = examples("redis.md")
    for url in urls.text.split():
        assert tfra_compat.TableOptions(storage=url).storage.is_redis

    with redis_servers.standalone() as server, fresh_graph():
        install.replacing("6379", server.port).execute(tfra_compat=tfra_compat)
        ids = tf.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(tf.get_variable("user_embeddings", [10, 1]), ids)
        write = tfra_compat.table(tf.global_variables()[0]).upsert([3, 99], [[1.5], [2.5]])
        export = terminal.folder / "export/1700000000"
        with initialized_session() as session:
            session.run(write)
            tf.saved_model.simple_save(session, str(export), {"ids": ids}, {"rows": rows})
        assert "TfraCompatRedisFind" in {node.op for node in nodes_of(export)}

        (libraries := terminal.folder / "libraries").mkdir()
        for name in ("_ops.so", "_redis.so"):
            shutil.copy(native.LIBRARY.with_name(name), libraries)
        ask = "print(model.signatures['serving_default'](tf.constant([99, 3], 'int64'))['rows'])"
        serve = serve.replacing("/opt/tfra_compat", libraries)
        terminal.write("serve.py", f"import tensorflow as tf\n{serve.text}{ask}")
        assert "[[2.5]\n [1.5]]" in terminal.bash("python serve.py")

        listing = terminal.run(inspect.replacing("6379", server.port))
        assert re.search(r"^user_embeddings .* 1 +2 +0 +-$", listing, re.MULTILINE)

        # Without its port, a command would go to whatever Redis this machine runs.
        assert delete.text.count("redis-cli") == delete.text.count("redis-cli -p 6379")
        server.client.set("tfra_compat:other:table:0", "kept")
        terminal.run(delete.replacing("6379", server.port))
        assert server.client.keys() == [b"tfra_compat:other:table:0"]


def test_knowledge_bank(terminal):
    in_process, server = examples("knowledge-bank.md")
    terminal.write("bank.py", in_process.text)
    shown = re.search(r"^print\(.*\)  # (.*)", in_process.text, re.MULTILINE)[1]
    assert shown in terminal.bash("python bank.py").splitlines()

    (address,) = free_cluster(bank=1)["bank"]
    terminal.write("server.py", server.replacing("localhost:2222", address).text)
    command = ["python", "server.py"]
    with subprocess.Popen(command, cwd=terminal.folder, env=terminal.environment) as process:
        try:
            bank = kb.Config(dim=2), "animals", address
            redis_servers.wait_until(lambda: _is_listening(address), "the bank listens")
            kb.dynamic_embedding_update(["cat"], [[1, 2]], *bank)
            assert kb.dynamic_embedding_lookup(["cat"], *bank).numpy().tolist() == [[1, 2]]
        finally:
            process.kill()


def _is_listening(address):
    host, _, port = address.rpartition(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0
