"""Wrote format_1.json, which is never written again: every hash in Redis, in hexadecimal.

From tests/: python -m redis_storage.data.make_fixture
"""

import json
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from harness import redis_servers
from harness.redis_jobs import Job

from tfra_compat.explicit import Table

HASHES = Path(__file__).with_name("format_1.json")
NAMESPACE = "a b:c"
WORDS = {b"": [1, 2], b"ready": [3, 4], b"\0\xff": [5, 6], b"shoe": [7, 8]}

# Base rows in two partitions; a pool, and the clocks and stamps of exact Adam.
SWAPPED = {
    "adopted": (2, tf.train.AdagradOptimizer, np.sin(np.arange(120)).reshape(30, 4)),
    "pooled": (None, tf.train.AdamOptimizer, 0.25),
}


def job(name, storage, initial=None):
    parts, optimizer, rows = SWAPPED[name]
    rows = np.float32(rows if initial is None else initial)

    def initializer(shape, dtype, partition_info=None):
        first = partition_info.var_offset[0] if partition_info else 0
        return tf.constant(rows[first : first + shape[0]] if rows.ndim else rows, dtype, shape)

    return Job(storage, parts, name, optimizer=optimizer(0.1), initializer=initializer)


def train(job):
    return job.initialize().train().train([1, 4, 10**12 + 1])


def words(storage):
    table = Table("words", 2, tf.string, initializer=9.0, devices=["/cpu:0"] * 2, storage=storage)
    table.add_slot("count", 0.5)
    return table


def main():
    with redis_servers.standalone() as server:
        url = server.url(namespace=NAMESPACE)
        for name in SWAPPED:
            with job(name, url) as each:
                train(each)
        table = words(url)
        table.upsert(list(WORDS), list(WORDS.values()))
        table.accumulate([b"shoe"], [[1, 1]], "count")
        hashes = {
            key.decode(): {f.hex(): value.hex() for f, value in server.client.hgetall(key).items()}
            for key in server.client.scan_iter()
        }
    HASHES.write_text(json.dumps(hashes, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
