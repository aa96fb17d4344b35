"""Tables that a program holds directly, in Redis."""

import numpy as np
import pytest
import tensorflow as tf
from harness import redis_servers

from tfra_compat.explicit import Table


def contents(table):
    return dict(zip(*(each.numpy().tolist() for each in table.export())))


@pytest.mark.parametrize("dtype", [tf.float32, tf.int8], ids=str)
@pytest.mark.parametrize(
    "keys", [[0, -1, 2**63 - 1], [b"", b"\0 *\r\n", b"ready"]], ids=["int", "text"]
)
def test_two_handles_share_the_rows(url, keys, dtype):
    key_dtype = tf.string if isinstance(keys[0], bytes) else tf.int64
    first, second = (Table("t", 2, key_dtype, dtype, [7, 8], ["/cpu:0"] * 2, url()) for _ in "ab")
    first.upsert(keys[:2], [[1, 2], [3, 4]])
    second.accumulate([keys[1], keys[2], keys[2]], [[1, 1]] * 3)
    first.remove(keys[:1])
    rows, exists = second.find_with_exists(keys)
    assert rows.numpy().tolist() == [[7, 8], [4, 5], [9, 10]]
    assert exists.numpy().tolist() == [False, True, True]
    assert contents(first) == {keys[1]: [4, 5], keys[2]: [9, 10]}
    second.clear()
    assert contents(first) == {}


def text_fields(server, url):
    pages = server.client.keys(f"*{url().partition('namespace=')[2]}*:texts:*")
    fields = [(page, field) for page in pages for field in server.client.hkeys(page)]
    counts = (b"ready", b"claims", b"bytes")
    return [(page, field) for page, field in fields if field not in counts]


def test_reads_and_removed_keys_leave_no_text(server, url):
    table, keys = Table("t", 1, tf.string, storage=url()), np.arange(20000).astype(bytes)
    table.find(keys)
    assert not text_fields(server, url)
    table.upsert(keys, np.arange(20000.0)[:, None])
    assert len(text_fields(server, url)) == 2 * 20000
    assert contents(table) == {key: [int(key)] for key in keys}
    table.remove(keys)
    assert not text_fields(server, url)


def test_a_string_whose_place_is_taken_gets_another(server, url):
    table = Table("t", 1, tf.string, storage=url())
    table.upsert(["a"], [[1.0]])
    # Give its index and its row to another string, as if that one had the same hash.
    (page, by_index), (_, by_text) = sorted(text_fields(server, url))
    server.client.hdel(page, by_text)
    server.client.hset(page, by_index, "rival")
    assert table.find(["a"]).numpy().tolist() == [[0]]
    table.accumulate(["a", "a"], [[2.0], [3.0]])
    assert contents(table) == {b"rival": [1], b"a": [5]}


def test_resuming_leaves_live_rows_alone_unless_asked(url, tmp_path):
    def checkpoint(**settings):
        return tf.train.Checkpoint(table=Table("t", 1, tf.string, storage=url(**settings)))

    saved = tf.train.Checkpoint(table=Table("t", 1, tf.string))
    saved.table.upsert(["a"], [[1.0]])
    path, live = saved.save(tmp_path / "model"), checkpoint()
    live.restore(path)
    assert contents(live.table) == {b"a": [1]}
    live.table.upsert(["a", "b"], [[2.0], [3.0]])
    for mode in ("share", "read"):
        checkpoint(mode=mode).restore(path)
    with pytest.raises(tf.errors.PermissionDeniedError, match="mode=read"):
        checkpoint(mode="read").table.upsert(["c"], [[4.0]])
    assert contents(live.table) == {b"a": [2], b"b": [3]}
    checkpoint(mode="replace").restore(path)
    assert contents(live.table) == {b"a": [1]}


def test_a_password_reaches_no_saved_model(tmp_path):
    with redis_servers.standalone() as server:
        server.client.config_set("requirepass", "sesame")
        root = tf.Module()
        root.table = Table("t", 1, storage=server.url().replace("//", "//:sesame@"))
        root.table.upsert([1], [[2.0]])
        tf.saved_model.save(root, str(tmp_path))
    saved = (tmp_path / "saved_model.pb").read_bytes()
    assert str(server.port).encode() in saved and b"sesame" not in saved
