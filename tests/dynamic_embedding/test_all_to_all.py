"""The all-to-all layer, with threads for ranks. `make test-horovod` runs it on Horovod itself."""

import contextvars
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from dynamic_embedding import ranks

from tfra_compat import dynamic_embedding as de
from tfra_compat.checkpoints import Checkpoint, Level
from tfra_compat.dynamic_embedding import rank_parts

AllToAll = de.keras.layers.HvdAllToAllEmbedding


class ThreadsAsHorovod:
    Sum = "sum"

    def __init__(self):
        self._rank = contextvars.ContextVar("rank", default=0)
        self._posted = [None] * ranks.RANKS
        self._barrier = threading.Barrier(ranks.RANKS, timeout=300)

    def init(self):
        pass

    def is_initialized(self):
        return True

    def rank(self):
        return self._rank.get()

    def size(self):
        return ranks.RANKS

    def allreduce(self, tensor, op):
        assert op == self.Sum
        return tf.add_n(self._from_all(tensor))

    def allgather(self, tensor, name, ignore_name_scope):
        return tf.concat(self._from_all(tf.get_static_value(tensor)), 0)

    def allgather_object(self, value):
        return self._from_all(value)

    def broadcast_variables(self, variables, root_rank):
        values = self._from_all([each.numpy() for each in variables])[root_rank]
        for variable, value in zip(variables, values):
            variable.assign(value)

    def shutdown(self):
        self._barrier.abort()

    def alltoall(self, tensor, splits):
        assert splits.dtype == tf.int32

        def exchange(values, counts):
            parts = [each[self.rank()] for each in self._from_all(tf.split(values, counts))]
            return tf.concat(parts, 0), tf.constant([len(part) for part in parts])

        @tf.custom_gradient
        def there_and_back(values):
            received, counts = exchange(values, splits)
            return (received, counts), lambda gradient, _: exchange(gradient, counts)[0]

        return there_and_back(tensor)

    def _from_all(self, value):
        self._posted[self.rank()] = value
        self._barrier.wait()
        values = list(self._posted)
        self._barrier.wait()
        return values

    def run(self, rank, function, *arguments):
        before = self._rank.set(rank)
        try:
            return function(*arguments)
        except Exception:
            self.shutdown()
            raise
        finally:
            self._rank.reset(before)

    def on_all(self, *call):
        with ThreadPoolExecutor(ranks.RANKS) as pool:
            jobs = [pool.submit(self.run, rank, *call) for rank in range(ranks.RANKS)]
        return [job.result() for job in jobs]


@pytest.fixture
def hvd(monkeypatch):
    hvd = ThreadsAsHorovod()
    monkeypatch.setitem(sys.modules, "horovod", types.SimpleNamespace(tensorflow=hvd))
    monkeypatch.setitem(sys.modules, "horovod.tensorflow", hvd)
    monkeypatch.setattr(rank_parts, "_exchanges", {})
    monkeypatch.setenv("HOROVOD_STALL_CHECK_TIME_SECONDS", "300")
    yield hvd
    hvd.shutdown()


@pytest.mark.parametrize("unique", [True, False])
def test_ranks_learn_what_one_process_does(hvd, unique):
    ranks.assert_like_one_process(hvd.on_all(ranks.as_rank, unique))


def files_in(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


def test_each_rank_saves_and_restores_only_its_own_part(hvd, tmp_path):
    paths = [str(tmp_path / name) for name in "ab"]
    assert hvd.on_all(ranks.save_and_restore, paths) == [7, 8]
    assert {name.partition(".")[0] for name in files_in(tmp_path)} == {"a", "b"}
    whole = tf.train.Checkpoint(layer=AllToAll(mpi_size=1, embedding_size=1, name="whole"))
    for other in (ranks.checkpoint("rank_0"), whole):
        with pytest.raises(tf.errors.InvalidArgumentError, match="another rank's part"):
            other.read(paths[1]).expect_partial()


def test_ranks_cannot_save_over_each_other(hvd, tmp_path):
    paths = [f"{tmp_path}/model", f"{tmp_path}/./model"]
    assert all("the same path" in each for each in hvd.on_all(ranks.save_and_restore, paths))
    assert files_in(tmp_path) == []


def test_a_save_on_rank_0_alone_fails_and_a_later_one_on_all_works(hvd, tmp_path, monkeypatch):
    model = tf.keras.Sequential([AllToAll(embedding_size=1, name="rows")])
    model.built, module = True, tf.Module()
    module.table = model.layers[0].params
    with monkeypatch.context() as impatient:
        impatient.setenv("HOROVOD_STALL_CHECK_TIME_SECONDS", "0.01")
        for save in (model.save_weights, lambda path: tf.saved_model.save(module, path)):
            with pytest.raises(RuntimeError, match="not all of the 2 ranks began to within"):
                save(str(tmp_path / "alone"))
    assert files_in(tmp_path) == []
    assert hvd.on_all(ranks.save_and_restore, [str(tmp_path / name) for name in "ab"]) == [7, 8]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_save_fails_at_once_if_the_other_ranks_have_ended(hvd, tmp_path, compiled):
    hvd.shutdown()
    outcome = ranks.save_and_restore([str(tmp_path / "alone")], compiled)
    assert "other ranks have ended or failed" in outcome
    assert not [name for name in files_in(tmp_path) if name.startswith("alone")]


def test_a_saved_model_of_each_rank_holds_no_python(hvd, tmp_path):
    def export():
        module = tf.Module()
        module.table = AllToAll(embedding_size=1, name=f"rank_{hvd.rank()}").params
        module.table.upsert([hvd.rank()], [[1]])
        tf.saved_model.save(module, tmp_path / str(hvd.rank()))

    hvd.on_all(export)
    assert b"PyFunc" not in (tmp_path / "1/saved_model.pb").read_bytes()


def trained_parts(hvd, **settings):
    """A model for each rank. Each also has a stale copy of all the others' rows."""
    models = [hvd.run(rank, lambda: ranks.new_model(**settings)) for rank in range(ranks.RANKS)]
    expected = []
    for rank, model in enumerate(models):
        layer, is_own = model.layers[0], rank == ranks.KEYS % 2
        gradient = tf.IndexedSlices(np.float32([[1, -2]] * is_own.sum()), ranks.KEYS[is_own])
        for _ in range(1 + rank):
            model.optimizer.apply_gradients([(gradient, layer.shadow)])
        expected.append(ranks.state_of(model))
        layer.params.upsert(ranks.KEYS[~is_own], np.full([(~is_own).sum(), 2], 99.0))
    return models, expected


@pytest.mark.parametrize("rows", [(0.1, 0.2), (0.5, 0.5)])
def test_ranks_save_one_checkpoint_that_any_number_restores(hvd, tmp_path, monkeypatch, rows):
    saver = de.FileSystemSaver(proc_size=2, proc_rank=0) if rows[0] == rows[1] else None
    creator = de.CuckooHashTableCreator(saver=saver)
    models, expected = trained_parts(hvd, rows=rows, devices=["/CPU:0"] * 2, kv_creator=creator)
    fresh = [hvd.run(rank, lambda: ranks.new_model(kv_creator=creator)) for rank in (0, 1)]

    path = f"{tmp_path}/ckpt-2"

    def save_twice_and_restore():
        checkpoint = de.train.DECheckpoint(model=models[hvd.rank()])
        manager = tf.train.CheckpointManager(checkpoint, tmp_path, max_to_keep=1)
        paths = [manager.save(), manager.save()]
        restored = de.train.DECheckpoint(model=fresh[hvd.rank()])
        restored.restore(
            manager.latest_checkpoint
        ).assert_existing_objects_matched().expect_partial()
        return paths[-1]

    assert hvd.on_all(save_twice_and_restore) == [path] * 2
    assert {name.partition(".")[0] for name in files_in(tmp_path)} == {"checkpoint", "ckpt-2"}
    assert list(map(ranks.state_of, fresh)) == expected
    everything = expected[0] | expected[1]
    for count in (1, 3):
        monkeypatch.setattr(ranks, "RANKS", count)
        for rank in range(count):
            model = hvd.run(rank, ranks.new_model)
            tf.train.Checkpoint(model=model).read(path).expect_partial()
            assert set(ranks.state_of(model)) == {
                key
                for key in everything
                if int(model.layers[0].params.partition_fn(tf.constant(key, tf.int64), count))
                == rank
            }
            assert ranks.state_of(model).items() <= everything.items()


def test_a_slot_that_one_rank_lacks_is_joined_at_its_initial_value(hvd, tmp_path):
    def save():
        layer = AllToAll(embedding_size=1, name=f"rank_{hvd.rank()}")
        layer.params.upsert([hvd.rank()], [[1]])
        if hvd.rank() == 1:
            optimizer = de.DynamicEmbeddingOptimizer(tf.keras.optimizers.legacy.Adagrad(1, 0.5))
            optimizer.apply_gradients([(tf.IndexedSlices([[2.0]], np.array([1])), layer.shadow)])
        return de.train.DECheckpoint(layer=layer).write(tmp_path / "model")

    saved = Checkpoint(hvd.on_all(save)[0])
    (shard,) = saved.table(saved.table_names[-1]).shards
    found = [(keys.item(), rows.item()) for keys, rows in shard.chunks(Level.OWN)]
    assert found == [(0, 0.5), (1, 4.5)]


def test_the_callbacks_go_by_rank_0(hvd, tmp_path):
    models, expected = trained_parts(hvd)

    def run():
        model, callbacks = models[hvd.rank()], de.keras.callbacks
        kernel, bias = model.layers[1].weights
        kernel.assign_add([[hvd.rank()], [0]]), bias.assign([hvd.rank()])
        broadcast = callbacks.DEHvdBroadcastGlobalVariablesCallback(local_variables=bias)
        saving = callbacks.ModelCheckpoint(f"{tmp_path}/{{loss}}", "loss", 0, True, True)
        broadcast.set_model(model), saving.set_model(model)
        broadcast.on_train_batch_end(0)
        for epoch, losses in enumerate([(5, 5), (6, 1), (4, 9)]):
            saving.on_epoch_end(epoch, {"loss": losses[hvd.rank()]})
        return [float(kernel[0, 0]), float(bias[0]), int(model.optimizer.iterations)]

    assert hvd.on_all(run) == [[1, 0, 1], [1, 1, 1]]
    assert {name.partition(".")[0] for name in files_in(tmp_path)} == {"checkpoint", "4", "5"}
    whole = ranks.new_model(mpi_size=1)
    whole.load_weights(tmp_path / "4").expect_partial()
    assert ranks.state_of(whole) == expected[0] | expected[1]


def test_save_model_writes_whole_tables(hvd, tmp_path):
    class Rows(tf.keras.Model):
        def __init__(self, layer):
            super().__init__()
            self.table = layer.params

        def call(self, ids):
            return self.table.lookup(ids)

    parts, expected = trained_parts(hvd)
    models = [Rows(each.layers[0]) for each in parts]
    for model in models:
        model(ranks.KEYS)
    hvd.on_all(lambda: de.keras.models.save_model(models[hvd.rank()], tmp_path / f"{hvd.rank()}"))
    assert [each.name for each in tmp_path.iterdir()] == ["0"]
    served = tf.saved_model.load(tmp_path / "0")(tf.constant(ranks.KEYS))
    assert served.numpy().tolist() == [(expected[0] | expected[1])[key][:2] for key in ranks.KEYS]


def test_a_joint_save_that_fails_raises_on_every_rank(hvd, tmp_path, monkeypatch):
    def errors_of(make_table, path):
        def save():
            with pytest.raises((RuntimeError, tf.errors.OpError)) as caught:
                de.train.DECheckpoint(table=make_table()).write(path)
            return str(caught.value)

        return hvd.on_all(save)

    def parted():
        saver = de.FileSystemSaver(ranks.RANKS, hvd.rank())
        return de.Variable(kv_creator=de.CuckooHashTableCreator(saver=saver))

    assert all("cannot be joined" in each for each in errors_of(parted, tmp_path / "model"))
    (tmp_path / "file").touch()
    assert "failed on rank 0" in errors_of(de.Variable, tmp_path / "file/model")[1]
    monkeypatch.setenv("HOROVOD_STALL_CHECK_TIME_SECONDS", "0.01")
    with pytest.raises(RuntimeError, match="All ranks must make this call"):
        de.train.DECheckpoint(table=de.Variable()).save(tmp_path / "model")
    assert files_in(tmp_path) == ["file"]


def test_the_v1_saver_saves_on_rank_0(hvd, session, tmp_path):
    session.run(tf.Variable(0).initializer)
    saver = de.train.DEHvdSaver()
    for rank in range(ranks.RANKS):
        hvd.run(rank, saver.save, session, f"{tmp_path}/{rank}")
    assert {name.partition(".")[0] for name in files_in(tmp_path)} == {"checkpoint", "0"}


def test_raw_files_must_say_whose_part_they_are(hvd, tmp_path):
    table = AllToAll(embedding_size=1).params
    with pytest.raises(ValueError, match="with proc_size=2 and proc_rank=0"):
        table.save_to_file_system(tmp_path)
    table.save_to_file_system(tmp_path, proc_size=2, proc_rank=0)
    with pytest.raises(tf.errors.DataLossError, match="1 parts of 2"):
        table.load_from_file_system(tmp_path, load_entire_dir=True)


def test_refusals(hvd):
    with pytest.raises(ValueError, match="mpi_size is 3, but Horovod has 2"):
        AllToAll(mpi_size=3, embedding_size=1)
    with pytest.raises(NotImplementedError, match="cannot send strings"):
        AllToAll(embedding_size=1, key_dtype=tf.string, name="words")


def test_one_rank_needs_no_horovod(monkeypatch):
    monkeypatch.setitem(sys.modules, "horovod.tensorflow", None)
    assert AllToAll(mpi_size=1, embedding_size=1, initializer=2.0)([5]) == 2
    with pytest.raises(ImportError, match=r"Install tfra-compat\[horovod\]"):
        AllToAll(embedding_size=1, name="divided")
