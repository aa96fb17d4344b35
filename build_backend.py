"""setuptools, with one addition: pip is told what the user's environment lacks of TensorFlow.

No fixed requirement can leave a user's own alone. `tensorflow` overwrites tensorflow-cpu, which has
the same files, and the newest `tf-keras` upgrades an older TensorFlow. So a wheel requires neither,
and an install from source asks for what is missing, and has the extras keep what is there. That
request is kept out of the wheel, although PEP 517 wants the two to agree, because pip may reuse the
wheel in another environment.
"""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

# For setup.py too. pip leaves this folder off the path, where an older tfra_compat may be.
sys.path.insert(0, str(Path(__file__).parent))

from tfra_compat.building import user_environment


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Any = None) -> str:
    # Anywhere else, an empty environment says nothing about the user's.
    if not user_environment.is_hidden_by_pip():
        return build_meta.prepare_metadata_for_build_wheel(metadata_directory, config_settings)
    installed = user_environment.packages()
    if sentence := user_environment.refusal(installed):
        sys.exit(sentence)
    name = build_meta.prepare_metadata_for_build_wheel(metadata_directory, config_settings)
    path = Path(metadata_directory, name, "METADATA")
    first_line, _, rest = path.read_text(encoding="utf-8").partition("\n")
    extras = re.findall(r"^Provides-Extra: (.+)$", rest, re.MULTILINE)
    wanted = user_environment.missing_requirements(installed)
    wanted += user_environment.pins(installed, extras)
    lines = [first_line, *(f"Requires-Dist: {each}" for each in wanted), rest]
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
