"""A script cannot tell the launcher from `python`, which is the oracle here."""

import os
import signal
import subprocess
import sys
import sysconfig
import zipfile

import pytest

DESCRIBE = """
    import sys
    print(__name__, __file__, __package__, __spec__ and __spec__.name, sorted(globals()))
    print(sys.argv, sys.path, sys.flags, sys.warnoptions, sys.stdout.write_through)
    print(sys.modules["__main__"].__dict__ is globals(), "tensorflow" in sys.modules)
"""


def outcome(result):
    return result.returncode, result.stdout, result.stderr


def same_as_python(project, *arguments, **options):
    result = project.run(*arguments, **options)
    assert outcome(result) == outcome(project.python(*arguments, **options))
    return result


@pytest.mark.parametrize(
    "program",
    [
        ["app/train.py"],
        ["link.py"],
        ["app"],
        ["app.zip"],
        ["-m", "app"],
        ["-m", "app.train"],
        ["--", "-odd name é.py"],
    ],
    ids=" ".join,
)
def test_every_kind_of_program(project, program):
    for name in ["app/train.py", "app/__main__.py", "-odd name é.py"]:
        project.write(name, DESCRIBE)
    (project.folder / "link.py").symlink_to("app/train.py")
    with zipfile.ZipFile(project.folder / "app.zip", "w") as archive:
        archive.write(project.folder / "app/__main__.py", "__main__.py")
    arguments = ["--strict", "--", "-m", "--help", "--report", "", "$HOME; *", "--keep"]
    assert same_as_python(project, *program, *arguments).returncode == 0


def test_a_double_dash_right_after_the_script_is_the_scripts(project):
    project.write("train.py", "import sys; print(sys.argv[1:])")
    assert same_as_python(project, "train.py", "--", "x").stdout == "['--', 'x']\n"


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('a message')", 1),
        ("def f(): 1 / 0\nf()", 1),
        ("def broken(:", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM),
    ],
)
def test_every_way_to_end(project, source, code):
    project.write("train.py", source)
    assert same_as_python(project, "train.py").returncode == code


@pytest.mark.parametrize("program", [["missing.py"], ["-m", "missing"], ["."]], ids=" ".join)
def test_a_program_that_is_not_there(project, program):
    assert same_as_python(project, *program).returncode != 0


def test_threads_then_atexit(project):
    project.write(
        "train.py",
        """
        import atexit, threading
        atexit.register(print, "atexit")
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
        """,
    )
    assert same_as_python(project, "train.py").stdout == "thread\natexit\n"


def test_absl_flags_pickle_and_stdin(project):
    project.write(
        "train.py",
        """
        import pickle
        from absl import app, flags
        flags.DEFINE_integer("steps", 1, "How many.")
        class Model: pass
        def main(rest):
            print(flags.FLAGS.steps, rest[1:], input(), type(pickle.loads(pickle.dumps(Model()))))
        app.run(main)
        """,
    )
    result = same_as_python(project, "train.py", "--steps=5", "extra", input="typed\n")
    assert result.stdout == "5 ['extra'] typed <class '__main__.Model'>\n"


def test_a_signal_to_the_launcher_reaches_the_scripts_handler(project):
    script = project.write(
        "train.py",
        """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
        print("ready", flush=True)
        for _ in range(3000):
            time.sleep(0.01)
        """,
    )
    command = [os.path.join(sysconfig.get_path("scripts"), "tfra-compat"), "run", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == 42


def test_interpreter_flags_are_passed_on(project):
    project.write("train.py", DESCRIBE)
    flags = ["-u", "-O", "-Wignore"]
    launched = project.python(*flags, "-m", "tfra_compat", "run", "train.py")
    assert outcome(launched) == outcome(project.python(*flags, "train.py"))


def test_the_users_pythonpath_and_sitecustomize_still_apply(project):
    project.write("site/sitecustomize.py", "import builtins; builtins.greeting = 'hello'")
    project.write("train.py", "import sys, sitecustomize; print(greeting, sitecustomize, sys.path)")
    path = os.pathsep.join([str(project.folder / "site"), *sys.path[1:]])
    result = same_as_python(project, "train.py", env={**os.environ, "PYTHONPATH": path})
    assert result.stdout.startswith("hello")
