import codecs

import pytest

from tfra_compat import TableOptions
from tfra_compat.cli import config
from tfra_compat.cli.errors import UsageError

SAMPLE = r"""exclude = "café"
regularize = "touched"

[tables.'user_\d+']
keep_buckets = false

[tables."a.b"]
lazy_adam = true
"""


@pytest.fixture
def load(tmp_path):
    def load(contents):
        path = tmp_path / "options.toml"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return config.install_arguments(config.load(str(path)))

    return load


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_byte_order_mark_and_line_ends(load, mark, newline):
    arguments = load(mark + SAMPLE.replace("\n", newline).encode())
    assert (arguments["exclude"], arguments["regularize"]) == ("café", "touched")
    assert list(arguments["tables"].items()) == [
        (r"user_\d+", TableOptions(keep_buckets=False)),
        ("a.b", TableOptions(lazy_adam=True)),
    ]


def test_an_empty_file_sets_nothing(load):
    assert load("") == {"tables": {}}


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("keep-buckets = true", "unknown key 'keep-buckets'; did you mean 'keep_buckets'?"),
        ("STRICT = true", "did you mean 'strict'?"),
        ("[table.x]", "did you mean 'tables'?"),
        ("zzz = 1", "the keys are include, exclude,"),
        ("[tables.x]\nlazy_adm = true", "[tables.'x']: unknown key 'lazy_adm'; did you mean"),
        ("[tables.x]\nfuse = true", "fuse applies to the whole run"),
        ("negative_ids = true", "negative_ids is set per table"),
        ("strict = 'true'", "strict must be true or false, or 'collision_free', not"),
        ("[tables.x]\nkeep_buckets = 1", "[tables.'x']: keep_buckets must be true or false, not 1"),
        ("regularize = 'some'", "regularize must be 'all' or 'touched', not 'some'"),
        ("include = [1]", "include takes regular expressions"),
        ("[include]\na = 1", "include takes a value, not a section"),
        ("tables = 3", "tables takes [tables.'regex'] sections"),
        ("[[tables]]\nlazy_adam = true", "tables takes [tables.'regex'] sections"),
        ("[tables]\nlazy_adam = true", "not 'lazy_adam' = True"),
        ("[tables.a.b]\nlazy_adam = true", "quote a regex that holds a dot: [tables.'a.b']"),
        ("exclude = '*_bias'", "exclude: '*_bias' is not a regular expression"),
        ("[tables.'(']", "tables: '(' is not a regular expression"),
        ("\nstrict = True", "line 2, column 10): 'strict = True'"),
        ("strict = true\nstrict = false\n", "line 2"),
        ('include = "a\\d"', "a regex with a backslash goes in single quotes"),
        ("include = [", "not valid TOML"),
        ("\nexclude = 'café'".encode("cp1252"), "line 2 is not UTF-8; save the file as UTF-8"),
        ("strict = true".encode("utf-16"), "line 1 is not UTF-8; save the file as UTF-8"),
        ("strict = true".encode("utf-16-le"), "not valid TOML"),
    ],
)
def test_a_bad_config_gets_one_line_that_names_the_cause(load, contents, cause):
    with pytest.raises(UsageError, match=r"^in the config '.*options\.toml': .*\Z") as error:
        load(contents)
    assert cause in str(error.value)
