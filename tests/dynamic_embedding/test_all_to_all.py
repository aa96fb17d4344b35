"""The all-to-all layer, with threads for ranks. `make test-horovod` runs it on Horovod itself."""

import contextvars
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf
from dynamic_embedding import ranks

from tfra_compat import dynamic_embedding as de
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

    def rank(self):
        return self._rank.get()

    def size(self):
        return ranks.RANKS

    def allreduce(self, tensor, op):
        assert op == self.Sum
        return tf.add_n(self._from_all(tensor))

    def allgather(self, tensor, name, ignore_name_scope):
        return tf.concat(self._from_all(tf.get_static_value(tensor)), 0)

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
