import uuid

import pytest
from harness.fixtures import default_graph  # noqa: F401
from stores import object_store
from tensorflow.python.ops import string_ops


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    return object_store.Stores(object_store.build(tmp_path_factory.mktemp("object_store")))


@pytest.fixture
def s3(stores, monkeypatch):
    """A new folder. Savers name their parts there as they do on S3, which they tell by a regex."""
    match = string_ops.regex_full_match

    def match_stand_in(text, pattern, *args, **kwargs):
        return match(text, pattern.replace("^s3:", f"^{object_store.S3}:"), *args, **kwargs)

    monkeypatch.setattr(string_ops, "regex_full_match", match_stand_in)
    return f"{object_store.S3}://bucket/{uuid.uuid4().hex}"


@pytest.fixture
def gcs(stores):
    return f"{object_store.GCS}://bucket/{uuid.uuid4().hex}"


@pytest.fixture(params=["s3", "gcs"])
def folder(request):
    return request.getfixturevalue(request.param)
