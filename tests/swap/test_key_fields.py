"""Which ids may share a table with a hash, and how graphs agree on keys through a checkpoint."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    assert_close,
    assert_decisions,
    distinct_rows,
    fresh_graph,
    loss_of,
    minimize,
    table_of,
)
from harness.checks import has_whole_hashes
from harness.exports import simple_save
from harness.graphs import initialized_session, without_graph_rewrites
from harness.id_forms import number, string_hash

import tfra_compat
from tfra_compat.checkpoints import Checkpoint, KeyField, keys_of

ROWS = 12
WORDS = [str(each) for each in range(20)]
PLAIN = without_graph_rewrites()


def fed(words):
    """Ids from 0 to 2, of which the graph shows nothing."""
    return number(tf.as_string(number(words) % 3))


class Job:
    """A graph that looks `table` up by each of the ids that `to_ids` makes of WORDS."""

    def __init__(self, to_ids, parts=None):
        self.words = tf.placeholder_with_default(WORDS, [None])
        self.table = table_of(distinct_rows(ROWS, DIM), parts=parts)
        ids = tf.nest.flatten(to_ids(self.words))
        self.rows = [tf.nn.embedding_lookup(self.table, each, "div") for each in ids]
        self.step, self.saver = minimize(loss_of(*self.rows)), tf.train.Saver()

    @property
    def record(self):
        return tfra_compat.explain()[0]


def trained(folder, to_ids, **options):
    """A checkpoint after one step, and the rows that it gives."""
    with fresh_graph(options):
        job = Job(to_ids)
        with initialized_session(config=PLAIN) as session:
            session.run(job.step)
            path = job.saver.save(session, f"{folder}/model", write_meta_graph=False)
            return path, session.run(job.rows)


def restored(path, to_ids, **options):
    with fresh_graph(options), tf.Session(config=PLAIN) as session:
        job = Job(to_ids)
        job.saver.restore(session, path)
        return session.run(job.rows), job.record


def two_fields(words):
    return [string_hash(words, 5), 5 + string_hash(words, 4), 9 + fed(words)]


# What keeps the buckets


def sampled(words):
    ids = string_hash(words, 9) + 3
    return tf.concat([ids, tf.random.uniform_candidate_sampler(ids[:, None], 1, 3, True, 12)[0]], 0)


KEPT = {
    "fed beside padding": (lambda w: tf.stack([string_hash(w, 11) + 1, fed(w)]), "no hashes"),
    "fed apart": (lambda w: [string_hash(w, 9) + 3, fed(w)], "no hashes"),
    "fed at its offset": (lambda w: [string_hash(w, 9) + 3, fed(w) + 3], "no hashes"),
    "sampled": (sampled, "no hashes"),
    "constant": (lambda w: [string_hash(w, 9) + 3, tf.constant([4])], "by a constant"),
    "modulo in its rows": (lambda w: [string_hash(w, 9), 7 + number(w) % 5], "keep_buckets=False"),
    "two hashes": (lambda w: string_hash(w, 3) * 4 + string_hash(w + "x", 4), "not straight"),
    "quotient": (lambda w: string_hash(w, 24) // 2, "not straight"),
    "clamped": (lambda w: tf.maximum(string_hash(w, 12), 1), "clamps"),
    "past the end": (lambda w: string_hash(w, 12) + 1, "rows 1 to 12, and the table has 12"),
    "after unique": (lambda w: tf.unique(string_hash(w, 9))[0] + 1, "distinct buckets"),
    "offset unknown": (lambda w: [string_hash(w, 3) + fed(w), 9 + fed(w)], "no hashes"),
}


@pytest.mark.parametrize("name", KEPT)
def test_buckets_stay(name):
    tfra_compat.install()
    to_ids, reason = KEPT[name]
    record = Job(to_ids).record
    assert record.dynamic and not record.collision_free
    assert reason in record.reason


@pytest.mark.parametrize("v2", [False, True])
def test_buckets_stay_where_a_loop_adds_to_them(v2):
    def to_ids(words):
        start = (0, string_hash(words, 5))
        return tf.while_loop(lambda n, _: n < 3, lambda n, ids: (n + 1, ids + 1), start)[1]

    with fresh_graph({}, control_flow_v2=v2):
        assert Job(to_ids).record.reason.startswith("keeps its buckets")


@pytest.mark.parametrize(
    ("options", "to_ids", "reason"),
    [
        ({"keep_buckets": False}, lambda w: number(w) % ROWS * fed(w), "may be negative"),
        ({"negative_ids": True}, two_fields, "may be negative"),
        ({"out_of_range": "zeros"}, two_fields, "options allow ids outside"),
    ],
)
def test_buckets_stay_where_an_id_with_no_key_could_not_fail_the_step(options, to_ids, reason):
    tfra_compat.install(tables={"table": tfra_compat.TableOptions(**options)})
    record = Job(to_ids).record
    assert not record.collision_free and reason in record.reason


def test_buckets_stay_where_the_program_writes_rows_by_number():
    tfra_compat.install()
    job = Job(two_fields)
    tfra_compat.table(job.table).upsert([3], distinct_rows(1, DIM))
    assert not job.record.collision_free and "may address buckets" in job.record.reason


def test_the_reason_names_a_field_that_keeps_its_buckets():
    tfra_compat.install()
    record = Job(lambda w: tf.stack([string_hash(w, 5), 5 + number(w) % 7])).record
    assert not record.collision_free
    assert "only some fields lose their buckets: keep_buckets=False would remove" in record.reason


def test_a_constant_outside_the_hashes_is_a_row_like_any_other(tmp_path):
    _, [_, padding] = trained(tmp_path, lambda w: [string_hash(w, 11) + 1, tf.constant([0])])
    assert Checkpoint(f"{tmp_path}/model").table("table").wide
    assert (padding != distinct_rows(ROWS, DIM)[0]).all()


def test_tables_of_different_sizes_share_a_hash():
    tfra_compat.install()
    ids, tables = string_hash(WORDS, 5), [table_of(distinct_rows(n, DIM), f"t{n}") for n in (5, 6)]
    rows = [tf.nn.embedding_lookup(each, ids, "div") for each in tables]
    assert_decisions(collision_free=["t5", "t6"])
    with initialized_session(config=PLAIN) as session:
        buckets, *rows = session.run([ids, *rows])
    np.testing.assert_equal(rows, [distinct_rows(n, DIM)[buckets] for n in (5, 6)])


def test_tables_that_need_other_keys_from_one_unique_keep_their_buckets():
    tfra_compat.install()
    ids, places = tf.unique(string_hash(WORDS, 5))
    for rows in (5, 6):
        tf.gather(tf.gather(table_of(distinct_rows(rows, DIM), f"t{rows}", None), ids), places)
    assert_decisions(dynamic=["t5", "t6"])


# Ids out of range

STRAYS = {
    "beyond the table": lambda w: [string_hash(w, 5), 5 + number(w)],
    "into the next field": lambda w: tf.stack([number(w), 3 + string_hash(w, 9)]),
    "offset": lambda w: string_hash(w, 5) + number(w),
    "a kept modulo": lambda w: [string_hash(w, 5), 5 + number(w) % 7 * number(w)],
    "no mask": lambda w: (string_hash(w, 5) + 1) * number(w),
}


@pytest.mark.parametrize("name", STRAYS)
def test_an_id_that_leaves_its_rows_never_becomes_anothers_key(name):
    tfra_compat.install()
    job = Job(STRAYS[name], parts=[None, 2][len(name) % 2])
    assert has_whole_hashes(job.record)
    with initialized_session(config=PLAIN) as session:
        session.run(job.step, {job.words: ["0", "1"]})
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"its field.*keep_buckets=True"):
            session.run(job.step, {job.words: ["0", "12"]})


def test_an_id_that_the_model_replaces_may_be_anything():
    def to_ids(words):
        return tf.where_v2(number(words) < 3, number(words), 3 + string_hash(words, 9))

    tfra_compat.install()
    job = Job(to_ids)
    assert job.record.collision_free
    with initialized_session(config=PLAIN) as session:
        [rows] = session.run(job.rows)
    np.testing.assert_equal(rows[:3], distinct_rows(ROWS, DIM)[:3])


def test_a_table_that_has_rows_beyond_its_own_keeps_them(tmp_path):
    to_ids = STRAYS["beyond the table"]
    path, expected = trained(tmp_path, to_ids, keep_buckets=True)
    rows, record = restored(path, to_ids)
    np.testing.assert_equal(rows, expected)
    assert "trained with ids outside its rows" in record.reason


# The record


def crossed(words):
    return tf.sparse.cross_hashed([words[:, None], words[:, None] + "x"], 4, 7).values


def test_keys_of_gives_the_keys_that_the_graph_makes(tmp_path):
    values = np.array([-(2**63), -1, 0, 5, 2**40 + 3, 2**63 - 1])

    def to_ids(words):
        strong = tf.strings.to_hash_bucket_strong(words, 2, [1, 2])
        old = tf.strings.to_hash_bucket(words, 2)
        modulo = tf.placeholder_with_default(values, [None]) % 2
        return [1 - old, 2 + 2 * strong, 5 + crossed(words), 9 + modulo, 11 + fed(words) // 3]

    with fresh_graph({"keep_buckets": False}):
        job = Job(to_ids, parts=3)
        keys, _ = tfra_compat.table(job.table).export()
        with initialized_session(config=PLAIN) as session:
            session.run(job.step)
            keys, path = session.run(keys), job.saver.save(session, f"{tmp_path}/model")
    fields = sorted(Checkpoint(path).table("table").key_fields)
    originals = [WORDS, range(20), [(each, each + "x") for each in WORDS], values, [0]]
    computed = [keys_of(field, ROWS, each) for field, each in zip(fields, originals)]
    assert [(each.first, each.end) for each in fields] == [
        (0, 2),
        (2, 5),
        (5, 9),
        (9, 11),
        (11, 12),
    ]
    assert set(keys) == set(np.concatenate(computed))
    assert len(set(keys)) > 3 * len(WORDS)


def test_the_record_has_an_offset_that_fills_a_tensor(tmp_path):
    path, _ = trained(tmp_path, lambda w: string_hash(w, 11) + tf.ones_like(w, tf.int64))
    [field] = Checkpoint(path).table("table").key_fields
    assert str(field) == "1 12 StringToHashBucketFast 11 1 1"


def test_a_hash_that_fills_its_table_is_its_own_key():
    field = KeyField(0, ROWS, "StringToHashBucketFast", ROWS)
    with initialized_session(config=PLAIN) as session:
        whole = session.run(string_hash(WORDS, (2**63 - 1) // ROWS * ROWS))
    np.testing.assert_equal(keys_of(field, ROWS, WORDS), whole)


OTHER_KEYS = {
    "hash": lambda w: tf.strings.to_hash_bucket(w, 5),
    "fills the table": lambda w: string_hash(w, ROWS),
    "offset": lambda w: 4 + string_hash(w, 4),
    "buckets fed": lambda w: [string_hash(w, 5), 5 + fed(w)],
    "all fed": fed,
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("fields"), two_fields)


@pytest.mark.parametrize("is_first_run", [True, False])
@pytest.mark.parametrize("name", OTHER_KEYS)
def test_a_graph_that_makes_other_keys_is_refused(name, is_first_run, checkpoint):
    tfra_compat.install()
    job = Job(OTHER_KEYS[name])
    with tf.Session(config=PLAIN) as session:
        if not is_first_run:
            session.run(tf.global_variables_initializer())
        with pytest.raises(tf.errors.OpError, match=r"trained (with other keys|without hash)"):
            job.saver.restore(session, checkpoint[0])


@pytest.mark.parametrize("field", [1, 2])
def test_a_graph_may_use_one_field_and_saves_the_record_of_all(field, checkpoint, tmp_path):
    path, expected = checkpoint
    tfra_compat.install()
    job = Job(lambda words: two_fields(words)[field], parts=2)
    with tf.Session(config=PLAIN) as session:
        job.saver.restore(session, path)
        np.testing.assert_equal(session.run(job.rows[0]), expected[field])
        again = job.saver.save(session, f"{tmp_path}/again")
    before, after = (Checkpoint(each).table("table").key_fields for each in (path, again))
    assert before == after


def test_a_field_that_was_trained_by_bucket_is_served_by_bucket(tmp_path):
    def hashed_elsewhere(words):
        return [string_hash(words, 5), 5 + number(tf.as_string(string_hash(words, 7)))]

    def hashed_here(words):
        return [string_hash(words, 5), 5 + string_hash(words, 7)]

    path, expected = trained(tmp_path, hashed_elsewhere)
    with fresh_graph({}), tf.Session(config=PLAIN) as session:
        job = Job(hashed_here)
        job.saver.restore(session, path)
        np.testing.assert_equal(session.run(job.rows), expected)
        assert "trained with the buckets of StringToHashBucketFast" in job.record.reason
        simple_save(session, tmp_path / "export", {"words": job.words}, {"rows": job.rows[1]})
    with fresh_graph(), tf.Session(config=PLAIN) as session:
        tf.saved_model.load(session, ["serve"], str(tmp_path / "export"))
        np.testing.assert_equal(session.run(job.rows[1].name), expected[1])


def columns(words, second=4, is_hashed=True):
    ids = [string_hash(words, 4), string_hash(words, second) if is_hashed else fed(words)]
    return tf.add(tf.stack([*ids, fed(words)], 1), [0, 4, 9])


def shapeless(words):
    return tf.placeholder_with_default(words, None)


# How training makes its ids, and how a graph that shows more or less of them makes the same.
SAME_KEYS = {
    "no shapes": (lambda w: columns(w, 5), lambda w: columns(shapeless(w), 5)),
    "a constant offset": (
        lambda w: string_hash(w, 4) + 4 * fed(w),
        lambda w: string_hash(w, 4) + 4 * tf.constant([int(x) % 3 for x in WORDS], tf.int64),
    ),
    "a computed feature": (
        lambda w: tf.stack([fed(w), 3 + string_hash(w, 9)]),
        lambda w: tf.stack([tf.abs(fed(w)), 3 + string_hash(w, 9)]),
    ),
}


@pytest.mark.parametrize("name", SAME_KEYS)
def test_a_graph_that_makes_the_same_keys_in_another_way_is_served(name, tmp_path):
    path, expected = trained(tmp_path, SAME_KEYS[name][0])
    assert Checkpoint(path).table("table").wide
    with fresh_graph({}), tf.Session(config=PLAIN) as session:
        job = Job(SAME_KEYS[name][1])
        job.saver.restore(session, path)
        np.testing.assert_equal(session.run(job.rows), expected)
        simple_save(session, tmp_path / "export", {"words": job.words}, {"rows": job.rows[0]})
    with fresh_graph(), tf.Session(config=PLAIN) as session:
        tf.saved_model.load(session, ["serve"], str(tmp_path / "export"))
        np.testing.assert_equal(session.run(job.rows[0].name), expected[0])


@pytest.mark.parametrize("was_hashed", [True, False])
def test_a_graph_with_no_shapes_is_refused_if_it_hashes_other_columns(was_hashed, tmp_path):
    path, _ = trained(tmp_path, lambda w: columns(w, is_hashed=was_hashed))
    with pytest.raises(tf.errors.OpError, match="trained without hash"):
        restored(path, lambda w: columns(shapeless(w), is_hashed=not was_hashed))


def test_an_export_may_get_the_buckets_that_input_fn_makes_for_training(tmp_path):
    def model_fn(features, mode):
        rows = tf.gather(table_of(distinct_rows(ROWS, DIM), parts=None), features["ids"])
        step = minimize(loss_of(rows)) if mode == "train" else None
        return tf.estimator.EstimatorSpec(mode, rows, loss_of(rows), step)

    def input_fn():
        words = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(WORDS)).get_next()
        return {"ids": string_hash(words, ROWS - 1) + 1}

    def receiver():
        given = {"ids": tf.placeholder(tf.int64, [None])}
        return tf.estimator.export.ServingInputReceiver(given, given)

    tfra_compat.install()
    config = tf.estimator.RunConfig(session_config=PLAIN)
    estimator = tf.estimator.Estimator(model_fn, str(tmp_path), config).train(input_fn)
    export = estimator.export_saved_model(str(tmp_path / "export"), receiver)
    assert not Checkpoint(estimator.latest_checkpoint()).table("table").wide
    expected = estimator.get_variable_value("table")
    assert (expected != distinct_rows(ROWS, DIM)).any()
    with fresh_graph(), tf.Session(config=PLAIN) as session:
        signature = tf.saved_model.load(session, ["serve"], export).signature_def["serving_default"]
        feeds = {signature.inputs["ids"].name: range(ROWS)}
        np.testing.assert_equal(session.run(signature.outputs["output"].name, feeds), expected)


def test_a_late_lookup_that_makes_other_keys_is_refused():
    tfra_compat.install()
    job = Job(two_fields)
    with initialized_session(config=PLAIN) as session:
        session.run(job.step)
        same, other = (tf.gather(job.table, n + string_hash(WORDS, 4)) for n in (5, 6))
        np.testing.assert_equal(*session.run([same, job.rows[1]]))
        with pytest.raises(tf.errors.OpError, match="other keys"):
            session.run(other)


def test_training_keeps_the_buckets_if_prediction_makes_other_keys(tmp_path):
    def model_fn(features, mode):
        words = features["words"]
        ids = two_fields(words) if mode != "infer" else OTHER_KEYS["buckets fed"](words)
        rows = tf.gather(table_of(distinct_rows(ROWS, DIM), parts=None), tf.stack(ids, 1))
        step = minimize(loss_of(rows)) if mode == "train" else None
        return tf.estimator.EstimatorSpec(mode, rows, loss_of(rows), step)

    def input_fn():
        return tf.data.Dataset.from_tensors({"words": WORDS})

    tfra_compat.install()
    config = tf.estimator.RunConfig(session_config=PLAIN)
    estimator = tf.estimator.Estimator(model_fn, str(tmp_path), config).train(input_fn)
    assert not Checkpoint(estimator.latest_checkpoint()).table("table").wide
    assert len(list(estimator.predict(input_fn))) == len(WORDS)


# Vocabularies


def vocabulary_file(folder, name, words):
    (folder / name).write_text("".join(f"{each}\n" for each in words))
    return str(folder / name)


def column_of_a_list(folder, words):
    column = tf.feature_column.categorical_column_with_vocabulary_list(
        "word", ["3", "8"], num_oov_buckets=1
    )
    embedded = tf.feature_column.embedding_column(column, DIM)
    return tf.feature_column.input_layer({"word": words[:, None]}, [embedded])


def file_of_unknown_size(folder, words):
    path = vocabulary_file(folder, "words", ["3", "8"])
    lines = tf.lookup.TextFileInitializer(path, tf.string, -2, tf.int64, -1)
    ids = tf.lookup.StaticVocabularyTable(lines, 1).lookup(words)
    return tf.nn.embedding_lookup(table_of(distinct_rows(3, DIM), parts=2), ids)


@pytest.mark.parametrize("embed", [column_of_a_list, file_of_unknown_size])
def test_unknown_words_part_and_known_ones_keep_their_rows(embed, tmp_path):
    tfra_compat.install()
    words = tf.placeholder(tf.string, [None])
    rows = embed(tmp_path, words)
    step = minimize(loss_of(rows))
    assert tfra_compat.explain()[0].collision_free
    with initialized_session(config=PLAIN) as session:
        before = session.run(rows, {words: ["3", "8", "a", "b"]})
        session.run(step, {words: ["3", "a"]})
        after = session.run(rows, {words: ["3", "8", "a", "b"]})
    np.testing.assert_equal(before[2], before[3])
    assert (before != after).any(axis=1).tolist() == [True, False, True, False]


def test_words_keep_their_rows_in_a_warm_start_with_a_new_vocabulary(tmp_path):
    def build(path):
        column = tf.feature_column.categorical_column_with_vocabulary_file("w", path, 2, 3)
        embedded = tf.feature_column.embedding_column(column, DIM)
        return tf.feature_column.input_layer({"w": [["a"], ["b"], ["c"], ["d"]]}, [embedded])

    old, new = vocabulary_file(tmp_path, "old", "ab"), vocabulary_file(tmp_path, "new", "bc")
    name = "input_layer/w_embedding/embedding_weights"
    with fresh_graph({}):
        step = minimize(loss_of(rows := build(old)))
        assert_decisions(collision_free=[name])
        with initialized_session(config=PLAIN) as session:
            session.run(step)
            expected, path = session.run(rows), tf.train.Saver().save(session, f"{tmp_path}/model")
    tfra_compat.install()
    rows = build(new)
    vocabulary = tf.train.VocabInfo(new, 2, 3, old, backup_initializer=tf.zeros_initializer())
    tf.train.warm_start(path, var_name_to_vocab_info={name: vocabulary})
    with initialized_session(config=PLAIN) as session:
        assert_close(session.run(rows), expected * np.float32([[0], [1], [0], [0]]))


def test_a_vocabulary_may_grow_into_spare_rows(tmp_path):
    def with_words(count):
        def to_ids(words):
            known = tf.lookup.KeyValueTensorInitializer(WORDS[:count], np.arange(count))
            return tf.lookup.StaticVocabularyTable(known, 2).lookup(words)

        return to_ids

    path, [before] = trained(tmp_path, with_words(3))
    with fresh_graph({}), tf.Session(config=PLAIN) as session:
        job = Job(with_words(5))
        job.saver.restore(session, path)
        session.run(tf.tables_initializer())
        [rows] = session.run(job.rows)
    np.testing.assert_equal(rows[:3], before[:3])
    # As in stock TensorFlow, the new words take over the rows of the former buckets.
    assert set(map(tuple, rows[3:5])) == set(map(tuple, before[3:]))


@pytest.mark.parametrize("periods", [24, "24", [2.0], [True], [0]])
def test_periods_are_checked(periods):
    with pytest.raises((TypeError, ValueError), match="periods must be"):
        tfra_compat.TableOptions(periods=periods)
