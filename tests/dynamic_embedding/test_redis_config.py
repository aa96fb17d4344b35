"""TFRA's JSON file. Nothing here opens a connection."""

import json

import pytest

from tfra_compat import dynamic_embedding as de

STANDALONE = {
    "redis_connection_mode": 2,
    "redis_host_ip": ["cache.invalid"],
    "redis_host_port": [7],
    "table_store_mode": 0,
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.delenv("TFRA_REDIS_CONFIG_PATH", raising=False)

    def read(text=None, **settings):
        path = tmp_path / "redis.json"
        path.write_text(json.dumps({**STANDALONE, **settings}) if text is None else text, "utf-8")
        return de.RedisTableCreator(de.RedisTableConfig(str(path)))._table_arguments(1)

    return read


@pytest.mark.parametrize(
    ("settings", "url"),
    [
        ({}, "redis://cache.invalid:7/0?namespace=test&mode=share"),
        (
            {"redis_host_port": 8, "redis_db": 3, "redis_socket_timeout": 50, "storage_slice": 4},
            "redis://cache.invalid:8/3?namespace=test&mode=share&timeout_ms=50",
        ),
        (
            {"redis_connection_mode": 0, "redis_host_ip": ["a", "::2"], "redis_host_port": [7, 8]},
            "redis+cluster://a:7,[::2]:8/0?namespace=test&mode=share",
        ),
        (
            {"redis_connection_mode": 1, "redis_master_name": "a&b", "model_tag_runtime": "x y"},
            "redis+sentinel://cache.invalid:7/0?namespace=x%20y&mode=share&master=a%26b",
        ),
    ],
)
def test_settings_become_a_url(read, settings, url):
    assert read(**settings) == {"storage": url}


def test_the_password_stays_out_of_the_url(read):
    storage = read(redis_user="me@home", redis_password="p@ss/#?é")["storage"]
    assert storage == "redis://me%40home@cache.invalid:7/0?namespace=test&mode=share"
    assert storage.password == "p@ss/#?é"


def test_store_mode_2_keeps_rows_out_of_checkpoints(read):
    assert read(table_store_mode=2, model_lib_abs_dir="/unused")["checkpoint"] is False


@pytest.mark.parametrize(
    "setting",
    [
        {"redis_hots_ip": ["a"]},
        {"redis_connection_mode": 3},
        {"redis_host_ip": ["a", "b"]},
        {"redis_host_ip": ["a/1?mode=replace"]},
        {"redis_host_port": ["7"]},
        {"redis_password": 1234},
        {"table_store_mode": 3},
        {"redis_read_access_slave": True},
        {"redis_sentinel_password": "1234", "redis_connection_mode": 1},
        {"redis_hash_tags_runtime": ["{a}"]},
        {"expire_model_tag_in_seconds": 60},
        {"model_lib_abs_dir": "/dumps", "table_store_mode": 1},
        {"using_md5_prefix_name": True, "table_store_mode": 2},
        {"model_tag_import": "yesterday"},
    ],
    ids=str,
)
def test_a_setting_is_refused_by_name(read, setting):
    with pytest.raises(ValueError, match=f"redis.json': .*{next(iter(setting))}") as caught:
        read(**setting)
    assert "1234" not in str(caught.value).partition("redis.json")[2]


@pytest.mark.parametrize("text", ["", "[]", '{"redis_db": 0,}'])
def test_a_file_that_is_no_config_is_refused(read, text):
    with pytest.raises(ValueError, match=r"Redis config '.*redis\.json'"):
        read(text)


def test_the_environment_comes_before_the_path(read, tmp_path, monkeypatch):
    def arguments(*config):
        return de.RedisTableCreator(de.RedisTableConfig(*config))._table_arguments(1)

    expected = read()
    with pytest.raises(ValueError, match="needs redis_config_abs_dir"):
        arguments()
    with pytest.raises(ValueError, match="No such file"):
        arguments(str(tmp_path / "absent"))
    monkeypatch.setenv("TFRA_REDIS_CONFIG_PATH", str(tmp_path / "redis.json"))
    assert arguments("absent") == expected
    with pytest.raises(ValueError, match="NOT_SET is not in the environment"):
        arguments("absent", "NOT_SET")
