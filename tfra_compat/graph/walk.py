"""The one search that passes use to follow edges, in whichever direction."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)


def walk(starts: Iterable[Item], onward: Callable[[Item], Iterable[Item]]) -> Iterator[Item]:
    """Yields `starts` and all that `onward` leads to from them, each once."""
    pending = list(dict.fromkeys(starts))
    seen = set(pending)
    while pending:
        item = pending.pop()
        yield item
        for each in onward(item):
            if each not in seen:
                seen.add(each)
                pending.append(each)
