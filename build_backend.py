"""setuptools, with one addition: pip is told what the user's environment lacks of TensorFlow.

No fixed requirement can leave a user's own alone. `tensorflow` overwrites tensorflow-cpu, which has
the same files, and the `tf-keras` that 2.22 needs upgrades 2.15. So a wheel requires neither, and
an install from source asks for what is missing. That request is kept out of the wheel, although
PEP 517 wants the two to agree, because pip may reuse the wheel in another environment.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

# For setup.py too. pip leaves this folder off the path, where an older tfra_compat may be.
sys.path.insert(0, str(Path(__file__).parent))

from tfra_compat.building import user_environment


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Any = None) -> str:
    name = build_meta.prepare_metadata_for_build_wheel(metadata_directory, config_settings)
    # Anywhere else, an empty environment says nothing about the user's.
    if user_environment.is_hidden_by_pip():
        missing = user_environment.missing_requirements(user_environment.packages())
        path = Path(metadata_directory, name, "METADATA")
        first_line, _, rest = path.read_text(encoding="utf-8").partition("\n")
        lines = [first_line, *(f"Requires-Dist: {each}" for each in missing), rest]
        path.write_text("\n".join(lines), encoding="utf-8")
    return name


def build_wheel(
    wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None
) -> str:
    return build_meta.build_wheel(wheel_directory, config_settings)


def build_editable(
    wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None
) -> str:
    return build_meta.build_editable(wheel_directory, config_settings)


prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel
