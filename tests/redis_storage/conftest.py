from harness.fixtures import default_graph  # noqa: F401
from harness.redis_fixtures import server, url  # noqa: F401
