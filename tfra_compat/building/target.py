"""The TensorFlow that the ops are built for. Run as a script, it describes the installed one."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

ANSWER = "The target is "


@dataclasses.dataclass(frozen=True)
class Target:
    """One build of TensorFlow, where it is installed.

    Attributes:
      version: As `tf.__version__`.
      build: Tells apart builds of one version, such as tensorflow-cpu's and conda's. It is the
        same wherever that build is installed.
    """

    version: str
    build: str
    compile_flags: list[str]
    link_flags: list[str]


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def describe(tf: Any) -> Target:
    compiling, linking = tf.sysconfig.get_compile_flags(), tf.sysconfig.get_link_flags()
    frameworks = Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework*")
    build = digest(
        tf.version.GIT_VERSION,
        tf.version.COMPILER_VERSION,
        tf.sysconfig.get_build_info(),
        [flag for flag in compiling + linking if not flag.startswith(("-I", "-L"))],
        # Builds against other versions of Abseil or protobuf can agree in all of the above.
        sorted({path.stat().st_size for path in frameworks if path.exists()}),
    )
    return Target(tf.version.VERSION, build, compiling, linking)


if __name__ == "__main__":
    import tensorflow

    print(f"\n{ANSWER}{json.dumps(dataclasses.asdict(describe(tensorflow)))}")
