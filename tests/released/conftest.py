from harness.fixtures import default_graph  # noqa: F401
