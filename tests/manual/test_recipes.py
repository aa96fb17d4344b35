"""The quick start, and the recipes that go on from it."""

import json
import re
import shutil

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import fresh_graph, initialized_session
from manual.conftest import Terminal
from manual.pages import examples, prose_of

import tfra_compat


@pytest.fixture(scope="module")
def quick_start(tmp_path_factory, forking_programs):
    """Its folder as stock TensorFlow trained it, and at the end of the page."""
    terminal = Terminal(tmp_path_factory.mktemp("quick_start"), forking_programs)
    train, stock, swap, inspect, serve, served = examples("quick-start.md")
    terminal.write("train.py", train.text)
    assert "tfra" not in train.text + serve.text + terminal.run(stock)
    before = shutil.copytree(terminal.folder, tmp_path_factory.mktemp("stock"), dirs_exist_ok=True)
    terminal.run(swap)
    terminal.run(inspect)
    terminal.write("serve.py", serve.text)
    terminal.run(served)
    return before, terminal.folder


@pytest.fixture
def before_the_swap(terminal, quick_start):
    shutil.copytree(quick_start[0], terminal.folder, dirs_exist_ok=True)
    return terminal


@pytest.fixture
def after_the_swap(terminal, quick_start):
    shutil.copytree(quick_start[1], terminal.folder, dirs_exist_ok=True)
    return terminal


def files_in(folder):
    return {path: path.read_bytes() if path.is_file() else b"" for path in folder.rglob("*")}


def test_decide(before_the_swap, namespaces):
    (plan,) = examples("decide.md")
    terminal = before_the_swap
    before = files_in(terminal.folder)
    assert "step 200: accuracy 1.000" in terminal.run(plan)
    (terminal.folder / "plan.toml").unlink()
    assert files_in(terminal.folder) == before


def test_migrate(before_the_swap):
    evaluate, check, remove_buckets, go_back, convert = examples("migrate.md")
    terminal = before_the_swap
    terminal.run(evaluate)
    (record,) = json.loads((terminal.folder / "report.json").read_text())["tables"]
    assert record["name"] == "users" and record["dynamic"]
    assert re.search(r"ckpt-200\ntables: 1.*all checksums match", terminal.run(check))
    assert "each hashed value gets its own row" in terminal.run(remove_buckets)
    terminal.run(go_back)
    terminal.run(convert)


def test_train_daily(after_the_swap):
    config, days = examples("train-daily.md")
    terminal = after_the_swap
    terminal.write("budget.toml", config.text)
    terminal.run(days)
    terminal.bash(
        "seq 0 2999 > all.txt; tfra-compat rows model --table users --ids all.txt --out all.npz"
    )
    has_row = np.load(terminal.folder / "all.npz")["sources"] == "own"
    assert has_row.reshape(3, 1000).sum(axis=1).tolist() == [0, 500, 1000]


def test_a_limit_keeps_to_the_budget_that_the_recipe_computes():
    formula = re.search(r"a row takes at most `(.*?)`", prose_of("train-daily.md"))[1]
    row_bytes = eval(formula, {"dimension": 32, "slots": 1})
    limit, batch = 400_000, 50_000
    with fresh_graph({"tables": {"users": tfra_compat.TableOptions(max_rows=limit)}}):
        ids, table = tf.placeholder(tf.int64, [None]), tf.get_variable("users", [10**9, 32])
        loss = tf.reduce_sum(tf.nn.embedding_lookup(table, ids))
        step = tf.train.AdagradOptimizer(0.1).minimize(loss)
        stats = tfra_compat.table(table).stats()
        with initialized_session() as session:
            for first in range(0, 3 * limit, batch):
                session.run(step, {ids: np.arange(first, first + batch)})
            figures = session.run(stats)
    assert figures["rows"] == limit
    assert figures["bytes"] <= row_bytes * (limit + batch)


def test_dump_vectors(after_the_swap):
    dump, index, search = examples("dump-vectors.md")
    terminal = after_the_swap
    terminal.run(dump)
    terminal.write("index.py", index.text)
    terminal.run(search)


def test_delete_a_user(after_the_swap):
    look, forget, clean_up = examples("delete-a-user.md")
    terminal = after_the_swap
    (row,) = re.findall("^17\town\t(.*)", terminal.run(look), re.MULTILINE)

    def copies_of_the_row():
        stored = np.float32(row.split()).tobytes()
        counts = [content.count(stored) for content in files_in(terminal.folder).values()]
        return [count for count in counts if count]

    # The odd users of a bucket have learned the same row, so theirs must stay.
    in_checkpoint, in_export = copies_of_the_row()
    terminal.run(forget)
    terminal.run(clean_up)
    assert copies_of_the_row() == [in_checkpoint - 1, in_export - 1]
    assert "17\tinitial\t" in terminal.run(look)
