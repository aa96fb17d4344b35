import json

from harness import redis_servers
from harness.redis_jobs import Job

from tfra_compat import cli


def test_it_lists_the_tables_of_a_namespace(url, tmp_path, capsys):
    storage = url(namespace="a [b]~+é")
    with Job(storage) as job, Job(storage) as evaluator, Job(url()) as elsewhere:
        evaluator.restore(job.initialize().train([1, 2, 70]).save(tmp_path / "model"))
        elsewhere.initialize().train()
        capsys.readouterr()
        assert cli.main(["inspect", storage, "--json"]) == 0
        [table] = json.loads(capsys.readouterr().out)["tables"]
        assert table == {
            "name": "table",
            "declared": "float 30 x 4 by id",
            "shards": 2,
            "rows": 3,
            "slots": ["Adagrad"],
            "drafts": 2,
        }
        assert cli.main(["inspect", storage]) == 0
        assert "table  float 30 x 4 by id  2       3     2       Adagrad" in capsys.readouterr().out


def test_a_dead_server_is_one_line_without_the_password(capsys):
    with redis_servers.Server() as server:
        assert cli.main(["inspect", server.url(login=":swordfish")]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "cannot read redis://" in line and "swordfish" not in line


def test_it_logs_in(capsys):
    with redis_servers.standalone() as server:
        server.client.config_set("requirepass", "swordfish")
        assert cli.main(["inspect", server.url(login=":swordfish", database=1)]) == 0
        assert cli.main(["inspect", server.url(login=":herring")]) == 1
    assert "does not accept the user and password" in capsys.readouterr().err
