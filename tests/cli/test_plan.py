"""`tfra-compat plan` as a command. tests/planning has what it finds out."""

import json
import os

import pytest

from tfra_compat.cli import config

SESSION_SCRIPT = """
    import shutil
    import tensorflow.compat.v1 as tf
    from tfra_compat.planning import trial

    trial._PATIENCE_SECONDS = 0.1
    shutil.rmtree("model")
    with tf.Graph().as_default(), tf.Session() as session:
        words = tf.placeholder(tf.string, [None])
        table = tf.get_variable("users", [3, 2])
        ids = tf.strings.to_hash_bucket_fast(words, 3)
        loss = tf.nn.l2_loss(tf.nn.embedding_lookup(table, ids))
        step = tf.train.AdamOptimizer(0.1).minimize(loss)
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, "model/model.ckpt")
        while True:
            for word in "abcdefgh":
                session.run(step, {words: [word]})
"""


def plan(project, *arguments, **options):
    return project.python("-m", "tfra_compat", "plan", *arguments, **options)


def test_a_difference_exits_with_1(project, namespaces, quick_children):
    project.write("train.py", SESSION_SCRIPT)
    kept = project.write("model/checkpoint", "the only copy")
    outputs = ["--report=report.json", "--write-config=plan.toml"]
    result = plan(project, "--steps=12", "--lazy-adam", *outputs, "train.py")
    assert result.returncode == 1, result.stderr
    assert "step 12 of 12" in result.stderr
    assert "did not stop training" in result.stdout and "DIFFERS from stock" in result.stdout
    assert list(kept.parent.iterdir()) == [kept] and kept.read_text() == "the only copy"
    report = json.loads((project.folder / "report.json").read_text())
    (users,) = report["tables"]
    assert (users["name"], users["collision_free"], users["distinct_ids"]) == ("users", True, 8)
    assert users["colliding_share"] >= 6 / 8 and report["proof"]["verdict"] == "different"
    assert config.load(str(project.folder / "plan.toml")) == {"lazy_adam": True}


def test_any_task_of_a_cluster_becomes_its_only_trainer(project):
    project.write("train.py", "import os; print(os.environ['TF_CONFIG']); exit(7)")
    cluster = {"chief": ["a:1"], "worker": ["b:1", "c:1"], "ps": ["d:1", "e:1"]}
    given = json.dumps({"cluster": cluster, "task": {"type": "ps", "index": 1}})
    result = plan(project, "--no-sandbox", "train.py", env={**os.environ, "TF_CONFIG": given})
    assert (result.returncode, result.stdout) == (3, "") and "code 7" in result.stderr
    assert json.loads(result.stderr.splitlines()[0]) == {
        "cluster": {"chief": ["localhost:0"], "ps": ["localhost:0"] * 2},
        "task": {"type": "chief", "index": 0},
    }


def test_without_a_sandbox_the_program_is_not_started(project, namespaces):
    project.write("train.py", "open('started', 'w')")
    # In a user namespace with no map of users, a process may not make another.
    prefix = (
        "import os, sys; os.execvp('unshare', ['unshare', '--user', sys.executable, *sys.argv[1:]])"
    )
    result = project.python("-c", prefix, "-m", "tfra_compat", "plan", "train.py")
    assert result.returncode == 3 and "--no-sandbox" in result.stderr
    assert not (project.folder / "started").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--steps=0", "train.py"], "--steps must be at least 1"),
        (["other.py"], "there is no script"),
        (["--write-config", "train.py", "train.py"], "would overwrite 'train.py'"),
        (["--config=a.toml", "--write-config=a.toml", "train.py"], "would overwrite 'a.toml'"),
        (["--report=missing/report.json", "train.py"], "cannot write"),
    ],
)
def test_a_bad_request(project, arguments, message):
    project.write("train.py", "print('started')")
    project.write("a.toml", "strict = true")
    result = plan(project, *arguments)
    assert result.returncode == 2 and message in result.stderr and "started" not in result.stderr
