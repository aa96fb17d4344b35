"""Trains a legacy model on a chief, workers, parameter servers and an evaluator on this machine."""

from __future__ import annotations

import argparse
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from estimator_demos.cluster_demo import local_cluster

_PROGRAM = Path(__file__).parents[1] / "clicks.py"
_TFRA_COMPAT = [sys.executable, "-m", "tfra_compat"]


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--servers", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2, help="besides the chief")
    parser.add_argument("--steps", type=int, default=10_000, help="of all trainers together")
    arguments = parser.parse_args()
    for name, least in (("servers", 1), ("workers", 0), ("steps", 1)):
        if getattr(arguments, name) < least:
            parser.error(f"--{name} must be at least {least}, not {getattr(arguments, name)}")

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    counts = {"ps": arguments.servers, "chief": 1, "worker": arguments.workers, "evaluator": 1}
    try:
        with tempfile.TemporaryDirectory(prefix="cluster-demo-") as folder:
            _train(counts, arguments.steps, Path(folder))
    except local_cluster.TaskError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _train(counts: dict[str, int], steps: int, folder: Path) -> None:
    model_dir = folder / "model"
    flags = [f"--model_dir={model_dir}", f"--train_steps={steps}"]
    command = [*_TFRA_COMPAT, "run", str(_PROGRAM), *flags]
    print(f"Every task runs: tfra-compat run {_PROGRAM.name} {' '.join(flags)}")
    with local_cluster.running(command, counts, folder) as cluster:
        for name, task in cluster.tasks.items():
            print(f"  {name:<12} process {task.pid}", flush=True)
        awaited = [cluster.tasks["chief-0"], cluster.tasks["evaluator-0"]]
        cluster.wait_until(lambda: all(task.poll() is not None for task in awaited))
        lines = cluster.log("evaluator-0").splitlines()
    metrics = json.loads(next(line for line in reversed(lines) if line.startswith("{")))
    print(f"\nAUC after {metrics['global_step']:,} steps: {metrics['auc']:.3f}")
    print("The model declares 100 hash buckets for its 2,000 items. Its checkpoint:\n", flush=True)
    inspected = subprocess.run(
        [*_TFRA_COMPAT, "inspect", model_dir], capture_output=True, text=True
    )
    if inspected.returncode:
        raise local_cluster.TaskError(inspected.stderr)
    print(inspected.stdout, end="")


if __name__ == "__main__":
    main()
