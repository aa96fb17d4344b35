"""Rows by original value, for a table in Redis."""

import numpy as np
from checkpoints.by_id import FORMS, SMALL, USERS, flags, running

import tfra_compat
from tfra_compat.cli import main


def test_a_session_forgets_the_live_rows_and_the_command_says_that_it_does_not(
    url, tmp_path, capsys
):
    form, size = FORMS["hash"], {"rows": 100 * SMALL, "parts": 2}
    with running(form, None, **size) as model:
        model.start().train(USERS).save(tmp_path)
    with running(form, {"tables": {"": tfra_compat.TableOptions(storage=url())}}, **size) as model:
        view = tfra_compat.table(model.table)
        found, forget, clear = view.rows(USERS[:4]), view.forget(USERS[1:3]), view.clear()
        model.start(tmp_path).train(USERS[:2]).save(tmp_path)
        before, sources = model.session.run(found)
        assert sources.tolist() == [b"own", b"own", b"bucket", b"bucket"]
        assert model.session.run(forget) == 2
        after, sources = model.session.run(found)
        assert sources.tolist() == [b"own", b"initial", b"initial", b"bucket"]
        np.testing.assert_array_equal(after[[0, 3]], before[[0, 3]])
        model.session.run(clear)
        np.testing.assert_array_equal(after[1:3], model.read(USERS[1:3]))
    assert main(["forget", str(tmp_path), *flags(form, USERS[0])]) == 0
    assert "the live table in Redis" in capsys.readouterr().out
