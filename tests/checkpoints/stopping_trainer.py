"""Resumes and saves as Estimator does, in a process that stop_at_files.c stops."""

import contextlib
import os
import sys
from typing import NamedTuple

import tensorflow.compat.v1 as tf
from checkpoints.crashing_trainer import KEYS, Counter, batch
from harness import fresh_graph
from harness.graphs import without_graph_rewrites

ROWS = KEYS + 100
OPTIONS = {
    "stock": None,
    "swapped": {},
    "incremental": {"incremental_saves": True},
    "tfra_api": None,
    "excluded": {"exclude": "table"},
}


class Scenario(NamedTuple):
    """A job of the kind `before` has saved step 2. One of the kind `after` goes on."""

    before: str
    after: str
    sharded: bool = True
    # Without a step in its name, every save replaces the one before.
    numbered: bool = True
    links: bool = True


SCENARIOS = {
    "first_swap": Scenario("stock", "swapped"),
    "first_swap_without_links": Scenario("stock", "swapped", sharded=False, links=False),
    "incremental": Scenario("incremental", "incremental"),
    "one_name": Scenario("incremental", "incremental", sharded=False, numbered=False),
    "tfra_api": Scenario("tfra_api", "tfra_api", numbered=False),
    "back_to_static": Scenario("swapped", "excluded", sharded=False),
}


class Trainer(Counter):
    def __init__(self, kind):
        with fresh_graph(OPTIONS[kind]):
            rows = None if kind == "tfra_api" else ROWS
            super().__init__(rows, swapped=kind in ("swapped", "incremental"))
            self.savers = {
                sharded: tf.train.Saver(sharded=sharded, max_to_keep=1, save_relative_paths=True)
                for sharded in (False, True)
            }
            self.session = tf.Session(config=without_graph_rewrites())

    def restore(self, folder, scenario):
        saver, state = self.savers[scenario.sharded], tf.train.get_checkpoint_state(folder)
        saver.restore(self.session, state.model_checkpoint_path)
        saver.recover_last_checkpoints(state.all_model_checkpoint_paths)

    def train(self):
        self.session.run(self.step, {self.ids: batch(self.session.run(self.global_step))})

    def save(self, folder, scenario):
        step = self.global_step if scenario.numbered else None
        saver = self.savers[scenario.sharded]
        return saver.save(self.session, f"{folder}/model", step, write_meta_graph=False)


@contextlib.contextmanager
def stopping(folder, links):
    names = ["STOP_UNDER", *([] if links else ["NO_LINKS"])]
    os.environ.update(dict.fromkeys(names, folder + "/"))
    yield
    for name in names:
        del os.environ[name]


def main(root):
    trainers = {kind: Trainer(kind) for kind in OPTIONS}
    for name, scenario in SCENARIOS.items():
        folder, before, after = f"{root}/{name}", *map(trainers.get, scenario[:2])
        os.mkdir(folder)
        before.session.run(before.initializer)
        before.savers[scenario.sharded].set_last_checkpoints([])
        for _ in range(2):
            before.train()
            before.save(folder, scenario)
        # Tells the test which folder to watch.
        with open(f"{root}/current", "w") as file:
            file.write(name)
        with stopping(folder, scenario.links):
            after.restore(folder, scenario)
            after.save(folder, scenario)
            # These rotate, and under incremental saves delete a base.
            for _ in range(2 if scenario.after == "incremental" else 1):
                after.train()
                after.save(folder, scenario)


if __name__ == "__main__":
    tf.disable_eager_execution()
    main(sys.argv[1])
