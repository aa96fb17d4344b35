"""`rows` and `forget` on object stores."""

import numpy as np
import tensorflow.compat.v1 as tf
from checkpoints.by_id import FORMS, USERS, flags, running

from tfra_compat.cli import main


def contents(folder):
    for parent, _, names in tf.io.gfile.walk(folder):
        for name in filter(None, names):
            with tf.io.gfile.GFile(f"{parent.rstrip('/')}/{name}", "rb") as file:
                yield file.read()


def test_an_id_is_forgotten_in_a_base_and_its_saves(folder, tmp_path):
    form = FORMS["hash"]
    with running(form, {"incremental_saves": True}, parts=None) as model:
        first = model.start().read(USERS[:1])
        tf.io.gfile.makedirs(folder)
        for step, values in enumerate([[*USERS, *map(str, range(2100))], USERS[1:3]]):
            model.train(values).saver.save(model.session, f"{folder}/model.ckpt", step)
        expected = model.read(USERS)
    secret, expected[0] = expected[0].tobytes(), first[0]
    assert any(secret in each for each in contents(folder))
    assert main(["forget", folder, *flags(form, USERS[0])]) == 0
    assert not any(secret in each for each in contents(folder))
    assert main(["rows", folder, *flags(form, *USERS), f"--out={folder}/rows.npz"]) == 0
    tf.io.gfile.copy(f"{folder}/rows.npz", str(tmp_path / "rows.npz"))
    np.testing.assert_array_equal(np.load(tmp_path / "rows.npz")["rows"], expected)
