"""`python export_program.py` wrote data/export with the first release. Never write it again."""

import tensorflow.compat.v1 as tf
from programs import DATA, PROGRAMS

import tfra_compat

SOURCE = "hashes_over_buckets"

if __name__ == "__main__":
    tfra_compat.install()
    with tf.Graph().as_default() as graph, tf.Session() as session:
        saver = PROGRAMS[SOURCE].build(PROGRAMS[SOURCE].shards)
        saver.restore(session, tf.train.latest_checkpoint(str(DATA / SOURCE)))
        ids, rows = map(graph.get_tensor_by_name, ("ids:0", "rows:0"))
        tf.saved_model.simple_save(session, str(DATA / "export"), {"ids": ids}, {"rows": rows})
