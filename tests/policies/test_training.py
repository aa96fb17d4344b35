"""Which keys have rows, step by step."""

import concurrent.futures

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import assert_matches_stock, make_table, tracing, train
from policies.jobs import ROWS, Job, gain_one, options, skewed_batches
from policies.model import Model

from tfra_compat import TableOptions

POLICIES = [
    {"admit_after": 3},
    {"expire_after_steps": 7},
    {"max_rows": 20},
    {"max_rows": 20, "evict": "lfu"},
    {"admit_after": 2, "expire_after_steps": 12, "max_rows": 20},
    {"admit_after": 2, "expire_after_steps": 12, "max_rows": 20, "evict": "lfu"},
]


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_matches_the_model(policy, shards, tmp_path):
    job, model = Job(shards, **policy), Model(shards, **policy)
    job.follow_and_save(model, tmp_path / "model", rounds=3, steps=60)
    stats = job.stats()
    assert stats["rows"] == len(model.rows)
    assert len(model.totals) > 1
    for name in ("new_keys", "refused_keys", "evicted_rows", "expired_rows"):
        assert stats[name] == model.totals[name]


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_batches_larger_than_the_limit_and_skewed_shards(evict):
    job, model = Job(4, max_rows=10, evict=evict), Model(4, max_rows=10, evict=evict)
    job.follow(model, [[0, 1], [0, 1], list(range(100, 400)), list(range(400, 800, 4))])
    assert len(job.gains()) == 10
    assert ({0, 1} <= job.gains().keys()) == (evict == "lfu")


def test_lookups_change_nothing():
    job = Job(admit_after=2, max_rows=2)
    job.train([1], [1], [2], [2], [3])
    for _ in range(5):
        job.lookup([1, 3, 4])
    assert job.train([4]) == {1: 1, 2: 1}
    assert job.train([3]) == {2: 1, 3: 1}


def two_optimizers(table, ids, step):
    with tf.control_dependencies([gain_one(table, ids[:1], None)]):
        return gain_one(table, ids[1:], step)


@pytest.mark.parametrize("policy", POLICIES[:2], ids=str)
def test_several_updates_in_a_step_count_once(policy):
    batches = [[*ids[-1:], *ids] for ids in skewed_batches(0, 60)]
    job, model = Job(step_of=two_optimizers, **policy), Model(1, **policy)
    if "expire_after_steps" in policy:
        # The first op of a step would remove an overdue row before the second came to it.
        batches = [[key % 5 + step // 20 * 5 for key in ids] for step, ids in enumerate(batches)]
    job.follow(model, batches)


def test_slots_of_a_keras_optimizer_wait_with_their_key():
    def step_of(table, ids, _):
        loss = -tf.reduce_sum(tf.nn.embedding_lookup(table, ids))
        optimizer = tf.keras.optimizers.Adagrad(1.0, initial_accumulator_value=0.0)
        return optimizer.apply_gradients(zip(tf.gradients(loss, [table]), [table]))

    job = Job(step_of=step_of, admit_after=3)
    base = job.lookup([5])
    assert job.train([5], [5]) == {}
    job.train([5])
    np.testing.assert_allclose(job.lookup([5]), base + 1, atol=1e-5)


def test_a_row_that_adam_only_moves_is_not_updated(tmp_path):
    def step_of(table, ids, step):
        loss = -tf.reduce_sum(tf.nn.embedding_lookup(table, ids))
        return tf.train.AdamOptimizer(0.1).minimize(loss, step)

    job = Job(step_of=step_of, expire_after_steps=3)
    base = job.lookup([1])
    assert job.train([1], [2], [2]).keys() == {1, 2}
    job.train([2])
    job.save(tmp_path / "model")
    assert job.train([2], [3]).keys() == {2, 3}
    np.testing.assert_array_equal(job.lookup([1]), base)


def test_expiry_follows_the_global_step_and_not_the_updates(tmp_path):
    job = Job(step_of=lambda table, ids, _: gain_one(table, ids, None), expire_after_steps=5)

    def keys_saved_at(step):
        job.run(lambda: job.step.assign(step))
        job.save(tmp_path / "model")
        return job.gains().keys()

    job.train([1], *[[2]] * 10)
    assert keys_saved_at(5) == {1, 2}
    job.train([2])
    assert keys_saved_at(6) == {2}
    job.run(lambda: job.step.assign(1000))
    job.run(lambda: job.view.upsert([3], np.zeros((1, 8))))
    assert keys_saved_at(1004) == {3}
    assert not keys_saved_at(1005)


def test_without_a_global_step_a_table_counts_its_own(tmp_path):
    job, model = Job(has_global_step=False, expire_after_steps=4), Model(1, expire_after_steps=4)
    job.follow(model, skewed_batches(0, 30))
    job.save(tmp_path / "model")
    model.save()
    assert job.gains() == model.gains()


def test_a_global_step_that_comes_after_training_began_is_ignored(tmp_path):
    job = Job(has_global_step=False, expire_after_steps=4)
    job.train([1])
    with job.graph.as_default():
        step, saver = tf.train.create_global_step(), tf.train.Saver([job.table])
    for value in (0, 100):
        step.load(value, job.session)
        job.train([1])
        saver.save(job.session, str(tmp_path / "model"), write_meta_graph=False)
    assert job.gains() == {1: 3}


@pytest.mark.parametrize(
    "behaviour",
    [{}, {"control_flow_v2": False}, {"control_flow_v2": False, "ref_variables": True}],
    ids=str,
)
def test_each_turn_of_a_loop_is_a_step(behaviour, tmp_path):
    def one_id_per_turn(table, ids, step):
        def body(turn):
            def work():
                with tf.control_dependencies([gain_one(table, ids[turn : turn + 1], step)]):
                    return turn + 1

            return tf.cond(turn >= 0, work, lambda: turn)

        return tf.while_loop(lambda turn: turn < tf.size(ids), body, [0])

    job = Job(step_of=one_id_per_turn, behaviour=behaviour, admit_after=2, expire_after_steps=3)
    job.train([1, 1, 2, 2, 3, 3, 4])
    job.save(tmp_path / "model")
    assert job.gains() == {3: 1}
    job.train([5, 5, 5])
    job.save(tmp_path / "model")
    assert job.gains() == {5: 2}


def test_direct_writes_need_no_admission_but_obey_the_limit():
    job = Job(admit_after=5, max_rows=3)
    job.run(lambda: job.view.upsert([1, 2], np.full((2, 8), 7.0)))
    job.run(lambda: tf.scatter_update(job.table, [3], np.full((1, 8), 9.0, np.float32)))
    assert job.train([1]) == {1: 8, 2: 7, 3: 9}
    job.run(lambda: job.view.upsert([ROWS], np.zeros((1, 8))))
    assert job.gains() == {1: 8, 3: 9, ROWS: 0}
    job.run(lambda: job.view.remove([1]))
    assert job.train([1], [3]) == {3: 10, ROWS: 0}


@pytest.mark.parametrize("reset", ["clear", "initialize"])
def test_a_fresh_start_forgets_the_counts(reset):
    job = Job(admit_after=2, max_rows=2)
    job.train([1, 2], [1, 2], [3])
    job.run(job.view.clear if reset == "clear" else lambda: job.initializer)
    assert job.train([3], [4, 5, 6]) == {}
    assert job.train([4], [5], [6]) == {5: 1, 6: 1}


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_concurrent_steps_and_saves(evict, tmp_path):
    job = Job(2, admit_after=3, max_rows=200, evict=evict, install={"incremental_saves": True})

    def work(worker):
        for step in range(60):
            cold = [10 + worker * 10_000 + step // 3 * 10 + i for i in range(10)]
            assert len(job.train([0, 1, *cold])) <= 200

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(work, worker) for worker in range(3)]
        paths = [job.save(tmp_path / f"model-{number}") for number in range(8)]
    assert [worker.result() for worker in workers]
    gains, stats = job.gains(), job.stats()
    assert (gains.pop(0), gains.pop(1), set(gains.values())) == (178, 178, {1})
    assert (stats["new_keys"], stats["refused_keys"], stats["evicted_rows"]) == (602, 1204, 402)
    for path in paths:
        assert len(job.restore(path).gains()) <= 200


def test_a_policy_that_never_acts_keeps_the_stock_numbers():
    def model(batch):
        return train(tf.nn.embedding_lookup(make_table(), batch.ids()))

    policy = options(expire_after_steps=100, max_rows=1000, evict="lfu")
    assert "TfraCompatSetGlobalStep" in assert_matches_stock(model, dynamic=["table"], **policy)


def test_only_expiry_adds_ops_to_a_step():
    def ops_of_a_step(**policy):
        job, trace = Job(**policy), tracing()
        job.session.run("GradientDescent", {job.ids: [1]}, **trace)
        return sorted(n.op for graph in trace["run_metadata"].partition_graphs for n in graph.node)

    assert ops_of_a_step() == ops_of_a_step(admit_after=2, max_rows=5)
    assert "TfraCompatSetGlobalStep" not in ops_of_a_step()


def test_a_limit_below_the_number_of_partitions_is_refused():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"max_rows=3 .* its 4 partitions"):
        Job(4, max_rows=3)


@pytest.mark.parametrize("name", ["admit_after", "expire_after_steps", "max_rows"])
def test_bad_counts_are_refused(name):
    for value in (0, -1, 2**63):
        with pytest.raises(ValueError, match=f"{name} must be from 1 to"):
            TableOptions(**{name: value})
    for value in (True, 2.0, "2", [2]):
        with pytest.raises(TypeError, match=f"{name} must be an integer"):
            TableOptions(**{name: value})
    assert TableOptions(**{name: np.int64(2)}) == TableOptions(**{name: 2})


def test_bad_eviction_is_refused():
    with pytest.raises(ValueError, match="evict='lfu' needs max_rows"):
        TableOptions(evict="lfu")
    for value in ("LRU", "fifo", None):
        with pytest.raises(ValueError, match="evict must be 'lru' or 'lfu'"):
            TableOptions(max_rows=5, evict=value)
