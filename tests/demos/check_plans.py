"""`tfra-compat plan` on every demo. `make test-plans` runs this."""

import json
from pathlib import Path

import pytest
from demos.test_wide_and_deep import write_census

ARGUMENTS = {
    "clicks.py": "--model_dir={}/model",
    "movielens.py": "--model_dir={0}/model --train_data={0}/ratings --eval_data={0}/ratings",
    "ranker.py": "--model_dir={0}/model --export_dir={0}/export",
    "tf1_slim.py": "--train_dir={}/model",
    "wide_and_deep.py": "--model_dir={0}/model --train_data={0}/adult --eval_data={0}/adult",
}
DEMOS = Path(__file__).parents[2] / "estimator_demos"


@pytest.mark.parametrize("script", sorted(each.name for each in DEMOS.glob("[!_]*.py")))
def test_the_swap_is_proved_and_nothing_is_written(python, tmp_path, namespaces, script):
    write_census(tmp_path / "adult", [], "")
    (tmp_path / "ratings").write_text("\n".join(f"{n % 70},{n},{n % 5 + 1}" for n in range(2000)))
    report = tmp_path / "report.json"
    flags = ["--steps=60", f"--report={report}", *["--tf1"] * script.startswith("tf1")]
    arguments = [each.format(tmp_path) for each in ARGUMENTS[script].split()]
    print(python("-m", "tfra_compat", "plan", *flags, str(DEMOS / script), *arguments))
    found = json.loads(report.read_text())
    assert (found["proof"]["verdict"], found["proof"]["steps"]) == ("same", 60)
    assert found["proof"]["tables"] == len(found["tables"]) > 0
    assert all(table["distinct_ids"] for table in found["tables"])
    assert sorted(each.name for each in tmp_path.iterdir()) == ["adult", "ratings", "report.json"]
