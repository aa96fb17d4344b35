"""How this folder's checkpoint was written: two partitions in stock form, and one keyed.

Never write it again: it stands for the checkpoints that users have.
"""

import json
from pathlib import Path

from checkpoints.jobs import DECLARED, swapped

IDS = [*DECLARED, 25, 99]


def main():
    folder = Path(__file__).parent
    assert not (folder / "expected.json").exists(), __doc__
    with swapped() as job:
        initial = job.initialize().read(IDS)
        job.train([9, 3, 2], [3, 25]).save(folder)
        expected = {"initial": initial, **job.future(IDS)}
    text = json.dumps({name: value.tolist() for name, value in expected.items()})
    (folder / "expected.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
