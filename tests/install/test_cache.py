"""Which library a process gets, and what it takes to get it."""

import errno
import os
import shutil
import tempfile

import pytest

from tfra_compat.building import cache, stamp
from tfra_compat.building.errors import BuildError


def test_the_packages_own_library_needs_no_compiler_or_cache(package, monkeypatch, capsys):
    package.build_in_place(package.tensorflow(15))
    monkeypatch.setenv("CXX", "absent")
    moved = package.tensorflow(15, place="another environment")
    assert package.libraries(moved).provide() == package.packaged / "_ops.so"
    assert not package.cache.exists()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("minor", "build", "reason"),
    [(22, "cuda", "are for TensorFlow 2.15.0"), (15, "cpu", "are for another build of")],
)
def test_another_tensorflow_is_built_for_once(package, monkeypatch, capsys, minor, build, reason):
    package.build_in_place(package.tensorflow(15))
    other = package.tensorflow(minor, build)
    library = package.libraries(other).provide()
    assert library.parents[1] == package.cache
    assert package.answer(library) == minor + 1
    message = capsys.readouterr().err
    assert reason in message and f"in {library.parent}. This happens once" in message
    monkeypatch.setenv("CXX", "absent")
    assert package.libraries(other).provide() == library
    assert capsys.readouterr().err == ""
    assert list(package.folder.glob("tmp/*")) == []


def test_an_upgrade_of_the_sources_is_built_again(package):
    tensorflow = package.tensorflow(22)
    old = package.libraries(tensorflow).provide()
    package.write("kernels/table/rules.cc", "int Part() { return 2; }")
    new = package.libraries(tensorflow).provide()
    assert (package.answer(old), package.answer(new)) == (23, 24)


def test_an_upgrade_under_a_running_process_is_not_filed_as_the_old_sources(package):
    libraries = package.libraries(package.tensorflow(22))
    package.write("kernels/table/rules.cc", "int Part() { return 2; }")
    with pytest.raises(BuildError, match="has changed since this process started"):
        libraries.provide()
    assert list(package.cache.rglob("*.so")) == []


def test_an_edit_in_a_checkout_gets_a_warning(package, capsys):
    tensorflow = package.tensorflow(15)
    package.build_in_place(tensorflow)
    package.write("kernels/table/rules.cc", "int Part() { return 2; }")
    package.write("setup.py", "")
    assert package.libraries(tensorflow).provide() == package.packaged / "_ops.so"
    assert "older than its sources" in capsys.readouterr().err
    assert package.answer(package.libraries(package.tensorflow(22)).provide()) == 24


def test_a_damaged_library_is_replaced(package):
    libraries = package.libraries(package.tensorflow(22))
    libraries.provide().write_bytes(b"")
    assert package.answer(libraries.provide()) == 23


@pytest.mark.parametrize(
    "variables", [{"CXX": "absent -O1"}, {"CXX": "'"}, {"CXX": "", "PATH": ""}]
)
def test_with_no_compiler_the_error_says_what_to_do(package, monkeypatch, variables):
    package.build_in_place(package.tensorflow(15))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    remedies = r"(?s)for TensorFlow 2\.15\.0.*2\.22\.0.*apt-get install g\+\+.*tfra-compat doctor"
    with pytest.raises(BuildError, match=remedies):
        package.libraries(package.tensorflow(22)).provide()


def test_of_workers_that_start_together_one_builds(package):
    package.gate.touch()
    tensorflow = package.tensorflow(22)
    workers = [package.start_worker(tensorflow) for _ in range(5)]
    messages = [worker.stderr.readline() for worker in workers]
    package.gate.unlink()
    assert [worker.communicate()[0] for worker in workers] == ["23\n"] * 5
    assert sum("Building" in message for message in messages) == 1
    assert sum("waiting for another process" in message for message in messages) == 4
    assert package.compilations() == 1


def test_when_the_builder_is_killed_a_waiting_worker_takes_over(package):
    package.gate.touch()
    tensorflow = package.tensorflow(22)
    first = package.start_worker(tensorflow)
    package.wait_for_compilations(1)
    (abandoned,) = package.folder.glob("tmp/tfra_compat-build-*")
    second = package.start_worker(tensorflow)
    assert "waiting" in second.stderr.readline()
    first.kill()
    package.wait_for_compilations(2)
    assert not (abandoned / "kernels").exists()
    package.gate.unlink()
    assert second.communicate()[0] == "23\n"


def test_without_locks_each_worker_builds_and_all_are_right(package):
    prelude = (
        "import fcntl\n"
        f"def refuse(*_): raise OSError({errno.ENOLCK}, 'No locks available')\n"
        "fcntl.flock = refuse"
    )
    package.gate.touch()
    tensorflow = package.tensorflow(22)
    workers = [package.start_worker(tensorflow, prelude) for _ in range(3)]
    package.wait_for_compilations(3)
    package.gate.unlink()
    assert [worker.communicate()[0] for worker in workers] == ["23\n"] * 3
    assert sorted(path.name for path in package.cache.glob("*/*")) == ["_ops.so", "lock"]


def test_a_filled_cache_is_only_read(package, monkeypatch):
    """As in an image, or in a copy on a machine with no compiler."""
    tensorflow = package.tensorflow(22)
    package.libraries(tensorflow).provide()
    copy = shutil.copytree(package.cache, package.folder / "copy", ignore=lambda *_: ["lock"])
    before = {path: path.stat().st_mtime_ns for path in (copy, *copy.rglob("*"))}
    monkeypatch.setenv("TFRA_COMPAT_CACHE", str(copy))
    monkeypatch.setenv("CXX", "absent")
    assert package.libraries(tensorflow).provide().parents[1] == copy
    assert {path: path.stat().st_mtime_ns for path in (copy, *copy.rglob("*"))} == before


@pytest.fixture
def home(package, monkeypatch):
    monkeypatch.delenv("TFRA_COMPAT_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(package.folder))
    monkeypatch.setattr("sys.platform", "linux")
    return package.folder


def test_where_the_cache_is(home, monkeypatch):
    temporary = home / f"tmp/tfra_compat-{os.geteuid()}"
    assert cache.roots() == [home / ".cache/tfra_compat", temporary]
    monkeypatch.setenv("HOME", str(home / "absent"))
    assert cache.roots() == [temporary]
    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache.roots() == [temporary]
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "x"))
    assert cache.roots() == [home / "x/tfra_compat", temporary]


def test_a_home_that_cannot_be_written_gives_way_to_the_temporary_folder(package, home, capsys):
    (home / ".cache").mkdir()
    (home / ".cache/tfra_compat").write_text("Permissions would not stop root.")
    libraries = package.libraries(package.tensorflow(22))
    assert libraries.provide().is_relative_to(tempfile.gettempdir())
    assert ".cache/tfra_compat cannot be the cache" in capsys.readouterr().err
    libraries.provide()
    assert package.compilations() == 1


@pytest.mark.parametrize(("level", "mode"), [(0, 0o775), (1, 0o757), (2, 0o1777)])
def test_nothing_is_loaded_from_where_others_can_write(package, level, mode):
    libraries = package.libraries(package.tensorflow(22))
    library = libraries.provide()
    [library, *library.parents][level].chmod(mode)
    with pytest.raises(BuildError, match=r"other users can write .*Set TFRA_COMPAT_CACHE"):
        libraries.provide()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_roots_cache_serves_everyone_and_another_users_does_not(package, monkeypatch):
    libraries = package.libraries(package.tensorflow(22))
    library = libraries.provide()
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert libraries.provide() == library
    os.chown(library.parent, 1001, -1)
    with pytest.raises(BuildError, match="another user owns"):
        libraries.provide()


def test_a_generous_umask_does_not_spoil_the_cache(package):
    before = os.umask(0)
    try:
        library = package.libraries(package.tensorflow(22)).provide()
    finally:
        os.umask(before)
    assert cache.readable(library.parent.name) == [library.parent]


def test_storages_are_built_with_the_ops(package):
    package.install_hiredis()
    library = package.libraries(package.tensorflow(22)).provide()
    assert package.answer(library.with_name("_redis.so")) == 7


@pytest.mark.parametrize("minor", [15, 22])
def test_hiredis_that_comes_later_adds_its_storage(package, minor):
    package.build_in_place(package.tensorflow(15))
    libraries = package.libraries(package.tensorflow(minor))
    before = libraries.provide()
    assert libraries.add_storages(before) == before
    package.install_hiredis()
    after = libraries.add_storages(before)
    assert libraries.provide() == after == libraries.add_storages(after)
    assert (package.answer(after), package.answer(after.with_name("_redis.so"))) == (minor + 1, 7)
    assert (package.compilations(), package.compilations("redis_0.cc")) == (2, 1)


def test_a_storage_whose_hiredis_is_elsewhere_now_is_built_again(package, monkeypatch):
    tensorflow = package.tensorflow(15)
    package.install_hiredis()
    package.build_in_place(tensorflow, "_redis.so")
    monkeypatch.setenv("HIREDIS_PREFIX", str(package.prefix.rename(package.folder / "moved")))
    libraries = package.libraries(tensorflow)
    libraries.add_storages(libraries.provide())
    assert package.answer(libraries.provide().with_name("_redis.so")) == 7


def test_openssl_that_comes_later_adds_tls(package):
    package.install_hiredis()
    package.build_in_place(package.tensorflow(15), "_redis.so")
    libraries = package.libraries(package.tensorflow(15))
    assert not stamp.has_tls(libraries.add_storages(libraries.provide()).with_name("_redis.so"))
    package.install_openssl()
    libraries.add_storages(libraries.provide())
    assert stamp.has_tls(libraries.provide().with_name("_redis.so"))


def test_an_entry_from_another_environment_takes_nothing_away(package):
    tensorflow = package.tensorflow(15)
    assert package.libraries(tensorflow).provide().parents[1] == package.cache
    package.install_hiredis()
    package.build_in_place(tensorflow, "_redis.so")
    assert package.libraries(tensorflow).provide().parent == package.packaged


def test_a_tensorflow_that_is_too_old_is_refused_before_the_compiler_starts(package):
    with pytest.raises(BuildError, match=r"^TensorFlow 2\.11\.0 is too old for tfra_compat"):
        package.libraries(package.tensorflow(11)).provide()
    assert package.compilations(unit="\n") == 0
