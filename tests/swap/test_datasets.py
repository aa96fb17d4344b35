"""Removing the collisions of ids that are hashed inside tf.data.

The swap must not move a prediction by a bit. Training is then compared with a stock model whose
table has a row for every value, and so is an export that hashes in its own graph.
"""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    assert_close,
    assert_decisions,
    assert_ran_on_tables,
    distinct_rows,
    fresh_graph,
    initialized_session,
    table_of,
    tracing,
)
from harness.exports import simple_save
from harness.graphs import without_graph_rewrites
from harness.id_forms import FORMS, Form, modulo, number, one_to_one, string_hash

Dataset = tf.data.Dataset
BUCKETS, STEPS = 5, 3
WORDS = np.arange(24).astype(str)
OFFSET = FORMS["padding_offset"]
ON_REQUEST = {"keep_buckets": False}


def words():
    return Dataset.from_tensor_slices(WORDS)


def lines():
    """Of one, two and three words."""
    texts = [" ".join(WORDS[at : at + 1 + at % 3]) for at in range(20)]
    return Dataset.from_tensor_slices(texts).map(lambda line: tf.string_split([line]).values)


def batches(to_ids):
    return words().batch(6).map(to_ids)


def initializable(dataset):
    iterator = tf.data.make_initializable_iterator(dataset)
    return iterator.get_next(), lambda session: session.run(iterator.initializer) or {}


def look_up(table, element):
    ids = element["ids"] if isinstance(element, dict) else element
    if isinstance(ids, tf.SparseTensor):
        return tf.nn.safe_embedding_lookup_sparse(table, ids)
    return tf.nn.embedding_lookup(table, getattr(ids, "flat_values", ids), "div")


def assert_loses_its_collisions(
    form=OFFSET, bucket=string_hash, dataset=batches, read=initializable, export=None, **behaviour
):
    """`read` gives a dataset's element, and a function that starts it and returns the feeds."""

    # AutoGraph would take a quarter of the time.
    @tf.autograph.experimental.do_not_convert
    def build(bucket, n):
        def to_ids(words):
            return form.ids(words, bucket, n)

        given = tf.placeholder(tf.string, [None], "words")
        return *read(dataset(to_ids).repeat()), given, to_ids(given)

    def trained(table, element):
        rows = look_up(table, element)
        return rows, tf.train.GradientDescentOptimizer(0.1).minimize(tf.nn.l2_loss(rows - 1))

    def run(session, start, fetches, **trace):
        feeds = start(session)
        return [session.run(fetches, feeds, **trace) for _ in range(STEPS)]

    first, plain = distinct_rows(form.rows(BUCKETS), DIM), without_graph_rewrites()
    plain.device_count["CPU"] = 2
    with fresh_graph(**behaviour):
        element, start, given, ids = build(bucket, BUCKETS)
        stock = [look_up(tf.constant(first), element), element]
        with initialized_session(config=plain) as session:
            before, buckets = run(session, start, stock), session.run(ids, {given: WORDS})
    with fresh_graph(**behaviour):
        element, start, given, ids = build(one_to_one, len(WORDS))
        rows = np.zeros([form.rows(len(WORDS)), DIM], np.float32)
        step, output = trained(table := tf.Variable(rows), element), look_up(table, ids)
        with initialized_session(config=plain) as session:
            own = session.run(ids, {given: WORDS})
            assert len(np.unique(own)) > len(np.unique(buckets))
            rows[0], rows[own] = first[0], first[buckets]
            table.load(rows, session)
            expected = run(session, start, step), session.run(output, {given: WORDS})

    with fresh_graph(ON_REQUEST, **behaviour):
        element, start, given, ids = build(bucket, BUCKETS)
        table = table_of(first, parts=2 if export else None)
        step, output = trained(table, element), look_up(table, ids)
        with initialized_session(config=None if export else plain) as session:
            found = run(session, start, [step[0], element])
            np.testing.assert_equal(*map(as_arrays, (found, before)))
            steps = run(session, start, step, **(trace := tracing()))
            assert_close((steps, session.run(output, {given: WORDS})), expected)
            assert_decisions(collision_free=["table"])
            if export:
                simple_save(session, export, {"words": given}, {"output": output})
        assert_ran_on_tables(trace["run_metadata"], ["table"])
    if export:
        with fresh_graph(), tf.Session(config=plain) as session:
            tf.saved_model.load(session, ["serve"], str(export))
            assert_close(session.run(output.name, {given.name: WORDS}), expected[1])


def as_arrays(values):
    leaves = tf.nest.flatten(values)
    return [each.to_list() if hasattr(each, "to_list") else each for each in leaves]


def after_a_vocabulary(words, bucket, n):
    with tf.init_scope():
        known = tf.lookup.KeyValueTensorInitializer(["3", "8"], tf.range(2, dtype=tf.int64))
        if bucket is string_hash:
            table = tf.lookup.StaticVocabularyTable(known, n)
        else:
            table = tf.lookup.StaticHashTable(known, -1)
    ids = table.lookup(words)
    return ids if bucket is string_hash else tf.where_v2(ids < 0, bucket(words, n) + 2, ids)


IN_A_MAP = {**FORMS, "after_a_vocabulary": Form(after_a_vocabulary, 1, 2)}


@pytest.mark.parametrize("name", IN_A_MAP)
def test_string_hash(name):
    assert_loses_its_collisions(IN_A_MAP[name])


@pytest.mark.parametrize(
    "name",
    ["times_a_mask", "spare_rows", "int32_arithmetic", "offsets_by_column", "after_a_vocabulary"],
)
def test_modulo(name):
    assert_loses_its_collisions(IN_A_MAP[name], modulo)


def test_export_hashes_in_its_own_graph(tmp_path):
    assert_loses_its_collisions(FORMS["stacked_fields"], export=tmp_path / "export")


def test_fields_that_get_their_offsets_in_the_model():
    def fields(words):
        bucket, n = chosen
        return tf.stack([bucket(words, n), number(words) // 12, bucket(words, n)], -1)

    def moved(fields):
        return tf.add(fields, [0, chosen[1], chosen[1] + 2])

    def ids(words, *bucket_and_n):
        chosen[:] = bucket_and_n
        return moved(fields(words))

    def dataset(to_ids):
        to_ids(WORDS)
        return words().map(fields).batch(6)

    def read(dataset):
        element, start = initializable(dataset)
        return moved(element), start

    chosen = []
    assert_loses_its_collisions(Form(ids, 2, 2), modulo, dataset, read)


def usual(to_ids):
    def parse(word):
        return {"word": word, "ids": to_ids(word), "count": number(word)}

    def for_one_file(part):
        return words().shard(2, part).map(parse, num_parallel_calls=2)

    options = tf.data.Options()
    options.threading.private_threadpool_size = 1
    dataset = Dataset.range(2).interleave(for_one_file, 2, num_parallel_calls=2).cache()
    dataset = dataset.filter(lambda each: tf.not_equal(each["ids"] * each["count"], -1))
    dataset = dataset.shuffle(9, seed=1).skip(1).take(22).batch(3).unbatch().batch(5).prefetch(1)
    return dataset.with_options(options).apply(tf.data.experimental.ignore_errors())


def mapped_again(to_ids):
    def weigh(ids, word):
        return {"a": tf.cast(ids, tf.float32), "ids": tf.cast(ids, tf.int32)[None], "z": word}

    pairs = words().map(lambda word: (to_ids(word), word))
    return pairs.apply(tf.data.experimental.map_and_batch(weigh, 6))


def padded(to_ids):
    return lines().map(lambda line: {"ids": to_ids(line), "words": line}).padded_batch(4)


def padded_with_a_hash(to_ids):
    return lines().map(to_ids).padded_batch(4, [3], to_ids(tf.constant("7")))


def bucketed_by_length(to_ids):
    return lines().map(to_ids).bucket_by_sequence_length(tf.size, [3], [3, 2])


def sparse(to_ids):
    def parse(line):
        split = tf.RaggedTensor.from_tensor(line[None]).to_sparse()
        return tf.sparse.reshape(split.with_values(to_ids(split.values)), [-1])

    return lines().map(parse).batch(2).unbatch().batch(4).map(lambda ids: {"ids": ids})


def ragged(to_ids):
    return lines().map(to_ids).ragged_batch(4)


def zipped(to_ids):
    hashed = words().map(lambda word: (to_ids(word), word)).shuffle(24, seed=1)
    parts = {"a": words(), "ids": hashed.map(lambda ids, _: ids), "z": hashed}
    return Dataset.zip(parts).batch(6)


def joined(to_ids):
    few, others = words().take(4).map(to_ids), words().skip(4).map(to_ids)
    return Dataset.sample_from_datasets([few.concatenate(others), others], seed=1).batch(6)


def sliced(to_ids):
    return Dataset.from_tensors(to_ids(tf.constant(WORDS))).flat_map(
        lambda ids: Dataset.from_tensor_slices(ids).batch(6)
    )


def captured(to_ids):
    ids, more = to_ids(tf.constant(WORDS)), batches(to_ids).skip(3)
    gathered = Dataset.range(2).batch(2).map(lambda at: tf.gather(ids, at))
    return gathered.concatenate(Dataset.range(2).flat_map(lambda _: more))


def windows(to_ids):
    pairs = words().map(lambda word: (word, to_ids(word))).window(5, 4)
    return pairs.flat_map(lambda _, ids: ids.batch(5))


def on_a_device(to_ids):
    return batches(to_ids).apply(tf.data.experimental.copy_to_device("/cpu:0")).prefetch(1)


@pytest.mark.parametrize(
    "dataset",
    [
        *(usual, mapped_again, padded, padded_with_a_hash, bucketed_by_length, sparse, ragged),
        *(zipped, joined, sliced, captured, windows, on_a_device),
    ],
)
def test_pipeline(dataset):
    assert_loses_its_collisions(dataset=dataset)


def one_shot(dataset):
    # Nothing can start it again, but a whole number of epochs is as good.
    return tf.data.make_one_shot_iterator(dataset.take(STEPS).repeat()).get_next(), lambda _: {}


def structure(dataset):
    return tf.data.get_output_types(dataset), tf.data.get_output_shapes(dataset)


def reinitializable(dataset):
    iterator = tf.data.Iterator.from_structure(*structure(dataset))
    _, second = iterator.make_initializer(dataset), iterator.make_initializer(dataset.skip(1))
    return iterator.get_next(), lambda session: session.run(second) or {}


def initialized_again_later(dataset):
    def start(session):
        later.append(dataset.map(tf.identity) if later else earlier)
        return session.run(iterator.make_initializer(later[-1])) or {}

    iterator, earlier, later = tf.data.make_initializable_iterator(dataset), dataset.take(9), []
    return iterator.get_next(), start


def by_string_handle(dataset):
    def start(session):
        # The second is made after the first run.
        iterator = others.pop() if others else tf.data.make_initializable_iterator(dataset)
        return {handle: session.run([iterator.string_handle(), iterator.initializer])[0]}

    handle = tf.placeholder(tf.string, [])
    others = [tf.data.make_initializable_iterator(dataset)]
    tf.data.make_one_shot_iterator(dataset).get_next()
    return tf.data.Iterator.from_string_handle(handle, *structure(dataset)).get_next(), start


def single_element(dataset):
    return dataset.take(1).get_single_element(), lambda _: {}


def reading(how):
    def read(dataset):
        iterator = tf.data.make_initializable_iterator(dataset)
        return how(iterator), lambda session: session.run(iterator.initializer) or {}

    return read


def as_optional(iterator):
    optional = iterator.get_next_as_optional()
    return tf.cond(optional.has_value(), optional.get_value, lambda: tf.zeros([6], tf.int64))


def in_a_loop(iterator):
    def body(count, _):
        return count + 1, tf.ensure_shape(iterator.get_next(), [6])

    return tf.while_loop(lambda count, _: count < 1, body, (0, tf.zeros([6], tf.int64)))[1]


def distributed(dataset):
    strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    iterator = strategy.make_input_fn_iterator(lambda _: dataset)
    first, second = strategy.experimental_local_results(iterator.get_next())
    initializer = tf.group(iterator.initializer)
    # Only one replica's ids reach the table.
    with tf.control_dependencies([first]):
        return tf.identity(second), lambda session: session.run(initializer) or {}


READS = {
    **{each.__name__: each for each in (one_shot, reinitializable, initialized_again_later)},
    **{each.__name__: each for each in (by_string_handle, single_element, distributed)},
    **{each.__name__: reading(each) for each in (as_optional, in_a_loop)},
}


@pytest.mark.parametrize("name", READS)
def test_iterator(name):
    assert_loses_its_collisions(read=READS[name])


def test_optional_in_a_v1_branch():
    assert_loses_its_collisions(read=READS["as_optional"], control_flow_v2=False)


def test_one_shot_iterator_with_functions_inside_functions():
    def dataset(to_ids):
        return Dataset.range(2).flat_map(lambda _: batches(to_ids)).shuffle(2, 1, False)

    assert_loses_its_collisions(FORMS["from_a_branch"], dataset=dataset, read=one_shot)


def test_dataset_inside_a_function():
    def ids(words, bucket, n):
        def through_a_dataset(words):
            dataset = Dataset.from_tensors(words).map(lambda each: bucket(each, n) + 1)
            return dataset.get_single_element()

        return tf.function(through_a_dataset, autograph=False)(words)

    def dataset(to_ids):
        return Dataset.from_tensors(to_ids(tf.constant(WORDS)))

    assert_loses_its_collisions(Form(ids), dataset=dataset)
