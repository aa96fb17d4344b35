"""`tfra-compat convert --to static`: weighted merges, averages, and the errors that lead to it."""

import re
import shlex

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import BEYOND, DECLARED, WORDS, buckets_of, stock, swapped
from harness import DIM, ROWS

from tfra_compat.serving import ExportError

# Words 0 to 9 are trained most, and 40 and above never.
BATCHES = [WORDS[:40], WORDS[:10], WORDS[:10], WORDS[:25]]


def folded(rows, shares):
    """What each word reads once the trained ones share their buckets."""
    buckets = buckets_of(WORDS)
    trained = (np.flatnonzero(buckets[:40] == each) for each in buckets)
    return [
        np.average(rows[words], 0, shares[words]) if len(words) else rows[word]
        for word, words in enumerate(trained)
    ]


@pytest.mark.parametrize(
    "optimizer, slot, basis",
    [
        (tf.train.AdagradOptimizer(0.1, name="Own"), "accumulator", "table/Own"),
        (tf.train.AdamOptimizer(0.1), "v", "table/Adam_1"),
        (tf.train.MomentumOptimizer(0.1, 0.9), None, "how far their rows moved"),
    ],
)
def test_keys_count_by_how_much_they_were_trained(tmp_path, command, optimizer, slot, basis):
    with swapped(hashed=True, parts=None, optimizer=lambda: optimizer) as job:
        before = job.initialize().read(WORDS)
        prefix, rows = job.train(*BATCHES).save(tmp_path / "model"), job.read(WORDS)
    arguments = "convert", prefix, tmp_path / "out", "--to", "static", "--merge", "weighted"
    assert f"They are weighted by {basis}\n" in command(*arguments).out
    shares = np.linalg.norm(rows - before, axis=1)
    if slot:
        command("convert", prefix, tmp_path / "rows.npz", "--to", "npz")
        saved = np.load(tmp_path / "rows.npz")
        order = [saved["table/rows"].tolist().index(each) for each in rows[:40].tolist()]
        sums = np.float64(saved[f"{basis}/rows"][order])
        start = np.float32(0.1 if slot == "accumulator" else 0)
        shares = (sums - start).sum(1)
        merged = tf.train.load_variable(str(tmp_path / "out"), basis)[buckets_of(WORDS[:40])]
        padded = np.concatenate([sums, np.zeros((len(WORDS) - 40, DIM))])
        np.testing.assert_allclose(merged, folded(padded, shares)[:40], rtol=1e-6)
    merged = tf.train.load_variable(str(tmp_path / "out"), "table")[buckets_of(WORDS)]
    np.testing.assert_allclose(merged, folded(rows, shares), rtol=0, atol=1e-6)
    assert not np.allclose(merged, folded(rows, np.ones(40)), rtol=0, atol=1e-2)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A model on stock, then with its buckets, then twice without. Gives what each save reads."""
    folder, saves = tmp_path_factory.mktemp("history"), {}
    for job, batches in [
        (stock(hashed=True), [WORDS]),
        (swapped({"keep_buckets": True}, hashed=True), [WORDS[::2]]),
        (swapped(hashed=True), [WORDS[:25], WORDS[15:40]]),
    ]:
        with job as job:
            job.restore(list(saves)[-1]) if saves else job.initialize()
            for batch in batches:
                prefix = job.train(batch).save(folder)
                saves[prefix] = job.read(WORDS), job.session.run(job.scale)
    return saves


@pytest.mark.parametrize("rule", ["mean", "weighted"])
def test_checkpoints_are_averaged_by_key(tmp_path, command, history, rule):
    first, *others = reversed(history)
    sources = [first, first + ".index", *others]
    output = command("convert", *sources, tmp_path, "--to", "static", "--merge", rule).out
    assert f"averaged 4 checkpoints, with the step of {first}" in output
    rows, scale = (np.mean(each, 0, np.float64) for each in zip(*history.values()))
    with stock(hashed=True) as job:
        job.restore(tf.train.latest_checkpoint(tmp_path))
        assert job.session.run([job.global_step, job.scale]) == [4, np.float32(scale)]
        is_exact = np.isclose(job.read(WORDS), folded(rows, np.ones(40)), 0, 1e-6).all(1)
    is_shared = np.bincount(buckets_of(WORDS[:40]), minlength=ROWS)[buckets_of(WORDS)] > 1
    np.testing.assert_array_equal(is_exact, ~is_shared | (rule == "mean"))


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16])
def test_tables_of_ids_are_averaged_with_the_rows_that_they_had_not_written(
    tmp_path, command, dtype
):
    ids, shape = [0, 1, 2, 29_999], (30_000, 3)
    with swapped(shape=shape, dtype=dtype) as job:
        job.initialize()
        saves = {job.train([each]).save(tmp_path / "model"): job.read(ids) for each in (1, 2)}
        beyond = job.train(BEYOND).save(tmp_path / "model")
    error = command("convert", *saves, beyond, tmp_path / "out", "--to", "static", code=1).err
    assert "outside its 30000 declared rows" in error
    command("convert", *saves, tmp_path / "out", "--to", "static")
    with stock(shape=shape, dtype=dtype) as job:
        rows = job.restore(tf.train.latest_checkpoint(tmp_path / "out")).read(ids)
    expected = np.mean([np.float64(each) for each in saves.values()], 0)
    np.testing.assert_array_equal(rows, expected.astype(dtype.as_numpy_dtype))


@pytest.mark.parametrize(
    "job, cause",
    [
        (lambda: swapped(hashed=True, name="other"), "one lacks it"),
        (lambda: swapped(hashed=True, parts=2), "partitions differ"),
        (lambda: swapped(hashed=True, strategy="div"), "partitions differ"),
        (lambda: stock(hashed=True, parts=2), "partitions differ"),
    ],
)
def test_other_models_are_not_averaged(tmp_path, command, history, job, cause):
    with job() as job:
        other = job.initialize().save(tmp_path / "model")
    arguments = list(history)[-1], other, tmp_path / "out", "--to", "static", "--merge", "mean"
    assert re.search(f"cannot average .*{cause}", command("convert", *arguments, code=1).err)


def test_a_failure_leaves_only_the_folders_that_were_there(tmp_path, command, history):
    (tmp_path / "old").mkdir()
    for target in ("old", "old/new/", "new/newer"):
        command("convert", list(history)[-1], f"{tmp_path}/{target}", "--to", "static", code=1)
    assert list(tmp_path.rglob("*")) == [tmp_path / "old"]
    assert "several sources" in command("convert", *history, "x", "--to", "npz", code=2).err


@pytest.mark.parametrize("hashed", [True, False])
def test_the_errors_of_whole_reads_name_commands_that_work(tmp_path, command, monkeypatch, hashed):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ids.txt").write_text("7\n")
    messages = []

    def fails(read, *arguments):
        with pytest.raises((tf.errors.OpError, ExportError)) as error:
            read(*arguments)
        messages.append(str(error.value))

    with swapped(hashed=hashed, parts=None) as job:
        prefix = job.initialize().train(WORDS).save(tmp_path / "it's a model")
        tf.train.export_meta_graph(prefix + ".meta")
        fails(job.session.run, job.table)
        fails(tf.train.load_variable, prefix, "table")
        graph = job.session.graph.as_graph_def()
        fails(tf.graph_util.convert_variables_to_constants, job.session, graph, ["outputs"])
    with swapped({"exclude": "table"}, hashed=hashed, parts=None) as job:
        fails(job.restore, prefix)
    for number, message in enumerate(messages):
        static, npz, rows, *_ = map(shlex.split, re.findall("`tfra-compat (.*?)`", message))
        words = [{"NAME": "table", "FILE": "ids.txt"}.get(each, each) for each in rows]
        assert "\n7\town\t" in "\n" + command(*words).out
        command(*(f"{number}" if each == "NEW_DIR" else each for each in static))
        assert tf.train.load_variable(f"{number}", "table").shape == (len(DECLARED), DIM)
        command(*(f"{number}.npz" if each == "rows.npz" else each for each in npz))
        assert "table/keys" in np.load(f"{number}.npz")
