import random
import re
import subprocess
import sys

import pytest


def test_the_demo_shows_the_swap_pulling_ahead(python, tmp_path):
    # Half the movies are liked. Four share a bucket, so the buckets hide much of that.
    choose = random.Random(0)
    movies = [choose.randrange(2000) for _ in range(30_000)]
    lines = [f"{choose.randrange(20)},{movie},{5 if movie % 2 else 1}" for movie in movies]
    ratings = tmp_path / "ratings.csv"
    ratings.write_text("\n".join(["userId,movieId,rating", *lines]))

    # The driver itself fails unless the launcher's report says that both tables were swapped.
    flags = [f"--ratings={ratings}", "--steps=1001"]
    output = python("-m", "estimator_demos.movielens_demo", *flags, stderr=subprocess.STDOUT)
    assert ".cc:" not in output.partition("Counting the rows")[0], "TensorFlow's log is shown"

    def figures(label):
        row = re.search(f"^{label}(.*)", output, re.MULTILINE)[1]
        return [float(figure.replace(",", "")) for figure in row.split()]

    _, stock, swapped = figures("AUC on held-out ratings")
    assert stock < 0.85 < 0.95 < swapped
    assert figures("steps in all") == [1001, 2002, 2002]
    assert figures("rows of movie_embeddings")[2] >= len(set(movies)) * 0.99
    assert min(figures("steps per second")) > 0
    assert "swapped user_embeddings" in output
    ending = " ".join(output.partition("\nResult:")[2].split())
    assert "is better at" in ending and f"{swapped:.3f}, against {stock:.3f} on stock" in ending


@pytest.mark.parametrize(("auc", "words"), [(0.6, "is worse at"), (0.701, "is about as good at")])
def test_the_demo_claims_no_gain_that_it_did_not_see(python, auc, words):
    program = (
        "from estimator_demos.movielens_demo.__main__ import Outcome, conclusion\n"
        f"print(conclusion(Outcome(1, 0.7, 1, None), Outcome(1, {auc}, 1, None)))"
    )
    assert words in python("-c", program)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "No such file"),
        ("a,b,c\n1,2,3", "needs a header that names userId, movieId, rating"),
        ("userId,movieId,rating\n1,2,good", "line 2: could not convert string to float: 'good'"),
        ("userId,movieId,rating\n1,2,3", "too few"),
    ],
)
def test_a_bad_ratings_file_gets_one_line(pytestconfig, tmp_path, contents, cause):
    ratings = tmp_path / "ratings.csv"
    if contents is not None:
        ratings.write_text(contents)
    command = [sys.executable, "-m", "estimator_demos.movielens_demo", f"--ratings={ratings}"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 1
    [message] = result.stderr.splitlines()
    assert cause in message


@pytest.mark.parametrize("name", ["movielens.py", "ranker.py", "wide_and_deep.py"])
def test_the_models_know_nothing_of_the_swap(pytestconfig, name):
    assert "tfra" not in (pytestconfig.rootpath / "estimator_demos" / name).read_text().lower()
