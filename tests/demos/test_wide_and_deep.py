import json
import random

import pytest

from tfra_compat import versions

HASHED = ["workclass", "education", "marital_status", "occupation"]
CROSSED = ["education_X_occupation", "age_bucketized_X_education_X_occupation"]
EMBEDDED = ["education", "occupation", "native_country"]


def write_census(path, heading, full_stop):
    """People in the layout of the UCI files, whose occupation decides their income."""
    choose = random.Random(path.name)
    lines = []
    for _ in range(1000):
        job = choose.randrange(12)
        income = ">50K" if job % 3 == 0 else "<=50K"
        lines.append(
            f"{choose.randrange(17, 90)}, Private, 1000, School-{choose.randrange(8)}, 9, Divorced,"
            f" Job-{job}, Wife, Other, Female, 0, 0, 40, ?, {income}{full_stop}"
        )
    path.write_text("\n".join([*heading, *lines, "", ""]))
    return path


def test_the_canned_estimator_runs_unmodified(python, run_swapped, tmp_path):
    command = [
        "estimator_demos/wide_and_deep.py",
        f"--train_data={write_census(tmp_path / 'adult.data', [], '')}",
        f"--eval_data={write_census(tmp_path / 'adult.test', ['|1x3 Cross validator'], '.')}",
        "--train_steps=100",
    ]
    static = [] if versions.has_estimator() else ["-m", "tfra_compat", "run", "--exclude=."]
    output = python(*static, *command, f"--model_dir={tmp_path / 'stock'}")
    stock = json.loads(output.splitlines()[-1])
    metrics, tables = run_swapped(*command, f"--model_dir={tmp_path / 'swapped'}")
    # So few words do not collide, and tables so small keep their seeded initial values.
    assert metrics == pytest.approx(stock, rel=1e-4)
    assert metrics["accuracy"] > metrics["accuracy_baseline"]
    assert [table for table in tables if not table["dynamic"]] == []
    assert {table["name"] for table in tables if table["collision_free"]} == {
        *(f"linear/linear_model/{name}/weights" for name in HASHED),
        *(
            f"dnn/input_from_feature_columns/input_layer/{name}_embedding/embedding_weights"
            for name in EMBEDDED
        ),
    }
    assert {table["name"] for table in tables} >= {
        f"linear/linear_model/{name}/weights" for name in [*CROSSED, "relationship"]
    }
