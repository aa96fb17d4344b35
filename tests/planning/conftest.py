import pytest
import tensorflow.compat.v1 as tf
from harness.fixtures import default_graph  # noqa: F401
from harness.redis_fixtures import server, url  # noqa: F401

import tfra_compat
from tfra_compat.patches import rehearsal
from tfra_compat.planning import findings
from tfra_compat.planning.trial import Trial


@pytest.fixture
def plan(tmp_path_factory):
    """Runs a function as `tfra-compat plan` runs a program, but in this process and no sandbox."""

    def plan(program, steps=20, **options):
        folder = str(tmp_path_factory.mktemp("findings"))
        tfra_compat.install(**options)
        trial = Trial(findings.Request(folder, steps))
        trial.start()
        try:
            with tf.Graph().as_default():
                program()
            trial.finish()
        finally:
            rehearsal.undo()
        found = findings.load(folder)
        found.by_name = {table.record.name: table for table in found.tables}
        return found

    return plan
