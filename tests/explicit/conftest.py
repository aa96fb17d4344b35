from harness.redis_fixtures import server, url  # noqa: F401
