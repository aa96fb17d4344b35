"""The outcome of one check."""

from __future__ import annotations

import dataclasses
import textwrap

OK, NOTE, PROBLEM = "ok", "note", "problem"


@dataclasses.dataclass(frozen=True)
class Finding:
    """A note is for something that only some jobs need. `path` is that of a library."""

    check: str
    status: str
    detail: str
    remedy: str = ""
    path: str | None = None

    def as_required(self) -> Finding:
        return dataclasses.replace(self, status=PROBLEM) if self.status == NOTE else self

    def __str__(self) -> str:
        heading = f"{self.status:<9}{self.check:<14}"
        text = "\n".join(filter(None, [self.detail, self.remedy]))
        return heading + textwrap.indent(text, " " * len(heading)).lstrip()
