TABLES = ["field_embeddings", "field_weights", "item_embeddings", "item_weights"]


def test_every_table_loses_its_collisions_with_no_option(run_swapped, tmp_path):
    metrics, tables = run_swapped(
        "estimator_demos/ranker.py",
        "--train_steps=200",
        f"--model_dir={tmp_path / 'model'}",
        f"--export_dir={tmp_path / 'export'}",
    )
    assert {(table["name"], table["collision_free"]) for table in tables} == {
        (name, True) for name in TABLES
    }
    assert metrics["auc"] > 0.65
    assert list((tmp_path / "export").glob("*/saved_model.pb"))
