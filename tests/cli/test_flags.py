"""Flags and the config, from the command line to the arguments of `install`."""

import argparse

import pytest

from tfra_compat import TableOptions
from tfra_compat.cli import config, run

pytestmark = pytest.mark.usefixtures("fake_tensorflow")


def installed(project, *flags):
    project.write("train.py", "import tensorflow as tf; print(tf.calls[0])")
    return eval(project.output(*flags, "train.py"), {"TableOptions": TableOptions})


def test_without_flags_install_keeps_its_own_defaults(project):
    assert installed(project) == {"tables": {}}


def test_every_flag(project):
    flags = ["--include", "a", "--include=é\\d '$x", "--exclude=-b", "--strict", "--keep-buckets"]
    flags += ["--incremental-saves", "--no-fuse"]
    assert installed(project, *flags, "--lazy-adam", "--regularize", "touched") == {
        "include": ["a", "é\\d '$x"],
        "exclude": ["-b"],
        "strict": True,
        "keep_buckets": True,
        "lazy_adam": True,
        "regularize": "touched",
        "incremental_saves": True,
        "fuse": False,
        "tables": {},
    }


def test_flags_override_the_config_key_by_key(project):
    project.write(
        "options.toml",
        """
        include = ["a", "b"]
        keep_buckets = true
        strict = true
        [tables."item"]
        negative_ids = true
        out_of_range = 'zeros'
        """,
    )
    assert installed(project, "--include=c", "--config=options.toml", "--no-keep-buckets") == {
        "include": ["c"],
        "keep_buckets": False,
        "strict": True,
        "tables": {"item": TableOptions(negative_ids=True, out_of_range="zeros")},
    }


def test_every_option_of_install_has_a_flag():
    parser = argparse.ArgumentParser()
    run.add_arguments(parser)
    assert set(config.KEYS) - set(vars(parser.parse_args([]))) == {"tables"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["python3", "train.py"], "leave out 'python3'"),
        (["--stric", "train.py"], "unrecognized arguments: --stric"),
        (["--regularize=some", "train.py"], "invalid choice: 'some'"),
        (["--exclude=(", "train.py"], "exclude: '(' is not a regular expression"),
        (["--config=none.toml", "train.py"], "'none.toml': No such file or directory"),
    ],
)
def test_bad_usage_stops_before_the_script(project, arguments, cause):
    project.write("train.py", "print('started')")
    result = project.run(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_our_flag_after_the_script_is_the_scripts_and_gets_a_warning(project):
    project.write("train.py", "import sys; print(*sys.argv[1:])")
    result = project.run("train.py", "--config=own.yaml", "--keep_buckets")
    assert result.stdout == "--config=own.yaml --keep_buckets\n"
    (warning,) = result.stderr.splitlines()
    assert "--keep_buckets comes after train.py" in warning


def test_help_needs_no_tensorflow(project):
    project.write("tensorflow/__init__.py", "raise SystemExit(1)")
    assert "--no-keep-buckets" in project.output("--help")


def test_strict_has_a_flag_for_its_higher_level(project):
    assert installed(project, "--strict-collision-free")["strict"] == "collision_free"
