import json

import pytest

pytestmark = pytest.mark.usefixtures("fake_tensorflow")


def tables(path):
    return json.loads(path.read_text(encoding="utf-8"))["tables"]


def names(project, path="report.json"):
    return sorted(table["name"] for table in tables(project.folder / path))


@pytest.mark.parametrize(("ending", "code"), [("", 0), ("raise SystemExit(3)", 3), ("1 / 0", 1)])
def test_it_is_written_however_the_script_ends(project, ending, code):
    project.write("train.py", f"import tensorflow as tf; tf.train('é')\n{ending}")
    assert project.run("--report", "report.json", "train.py").returncode == code
    assert tables(project.folder / "report.json") == [
        {"name": "é", "dynamic": True, "collision_free": False, "reason": "a reason", "mode": ""}
    ]


def test_an_earlier_runs_records_are_dropped(project):
    project.write("report.json", '{"tables": [{"name": "stale"}]}')
    project.write("train.py", "")
    project.output("--report", "report.json", "train.py")
    assert names(project) == []


def test_the_script_may_change_directory_and_empty_its_output_folder(project):
    project.write("out/old", "")
    project.write(
        "train.py",
        """
        import os, shutil, tensorflow as tf
        shutil.rmtree("out")
        os.chdir("tensorflow")
        tf.train("users")
        """,
    )
    project.output("--report", "out/report.json", "train.py")
    assert names(project, "out/report.json") == ["users"]


def test_a_thread_that_outlives_the_main_one_is_included(project):
    project.write(
        "train.py",
        """
        import threading, tensorflow as tf
        threading.Thread(target=lambda: (threading.main_thread().join(), tf.train("late"))).start()
        """,
    )
    project.output("--report", "report.json", "train.py")
    assert names(project) == ["late"]


@pytest.mark.parametrize("first_line", ["import tensorflow", ""], ids=["early", "late"])
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_add_their_records_once(project, method, first_line):
    project.write(
        "train.py",
        f"""
        {first_line}
        import multiprocessing
        def work(name):
            import tensorflow as tf
            tf.train(name)
            tf.train("shared")
        if __name__ == "__main__":
            for name in "abc":
                multiprocessing.get_context({method!r}).Process(target=work, args=[name]).start()
        """,
    )
    project.output("--report", "report.json", "train.py")
    assert names(project) == ["a", "b", "c", "shared"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("missing/report.json", "No such file or directory"),
        ("", "No such file or directory"),
        ("tensorflow", "not a regular file"),
        ("./train", "would overwrite"),
        ("options.toml", "would overwrite"),
        ("other.py", "would overwrite"),
    ],
)
def test_a_bad_path_is_refused_before_the_script_starts(project, path, cause):
    files = {"train": "print('started')", "options.toml": "strict = true", "other.py": "pass"}
    for name, text in files.items():
        project.write(name, text)
    result = project.run("--config", "options.toml", "--report", path, "train")
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
    assert repr(path) in result.stderr
    assert {name: (project.folder / name).read_text() for name in files} == files


def test_a_report_that_cannot_be_finished_is_mentioned(project):
    project.write("train.py", "import os, tensorflow; os.remove('r.json'); os.mkdir('r.json')")
    assert "cannot update the report" in project.run("--report", "r.json", "train.py").stderr
