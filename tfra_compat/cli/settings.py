"""What `tfra-compat run` passes to the script's process, and to the processes that it starts."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import tfra_compat
from tfra_compat.cli import config, exits, report_file
from tfra_compat.planning.findings import Request


@dataclasses.dataclass(frozen=True)
class Settings:
    """One run's request, already checked.

    Attributes:
      options: The options of `install`, in the form of the config file.
      tf1: Whether the source was written for TensorFlow 1.x.
      report: The absolute path of the report, if one is wanted.
    """

    options: dict[str, Any]
    tf1: bool
    report: str | None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Settings:
        return cls(**json.loads(text))

    def apply(self) -> None:
        """Puts the request into effect in this process, which has imported TensorFlow."""
        tfra_compat.install(**config.install_arguments(self.options))
        if self.tf1:
            from tfra_compat import tf1

            tf1.install()
        if self.report is not None:
            report_file.update_at_exit(self.report)
        if request := Request.of_this_process():
            from tfra_compat.planning.trial import Trial

            trial = Trial(request)
            trial.start()
            exits.at_exit(trial.finish)
