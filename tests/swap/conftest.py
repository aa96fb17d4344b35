from harness.fixtures import default_graph, log  # noqa: F401
