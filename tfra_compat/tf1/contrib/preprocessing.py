"""`tf.contrib.learn.preprocessing`: numbers words and categories, outside the graph.

Programs pickle these objects, so the attributes have the names that they had in 1.15.
"""

from __future__ import annotations

import collections
import math
import pickle
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

__all__ = ["CategoricalProcessor", "CategoricalVocabulary", "VocabularyProcessor", "tokenizer"]

# An acronym, one hump of a CamelCase word, or a word with its apostrophes and hyphens.
_TOKEN = re.compile(r"[A-Z]{2,}(?![a-z])|[A-Z][a-z]+(?=[A-Z])|[-'\w]+")


def tokenizer(iterator: Iterable[str]) -> Iterator[list[str]]:
    return (_TOKEN.findall(text) for text in iterator)


class CategoricalVocabulary:
    """Numbers categories from 1 in the order of their arrival. Once frozen, new ones get 0."""

    def __init__(self, unknown_token: Hashable = "<UNK>", support_reverse: bool = True) -> None:
        self._unknown_token, self._support_reverse = unknown_token, support_reverse
        self._freq: dict[Any, int] = collections.defaultdict(int)
        self._freeze = False
        self._number([])

    def __len__(self) -> int:
        return len(self._mapping)

    def freeze(self, freeze: bool = True) -> None:
        self._freeze = freeze

    def get(self, category: Hashable) -> int:
        if not self._freeze and category not in self._mapping:
            self._mapping[category] = len(self)
            if self._support_reverse:
                self._reverse_mapping.append(category)
        return self._mapping.get(category, 0)

    def add(self, category: Hashable, count: int = 1) -> None:
        if self.get(category):
            self._freq[category] = self._freq.get(category, 0) + count

    def trim(self, min_frequency: int, max_frequency: int = -1) -> None:
        """Keeps the counts strictly between the limits, and renumbers with the commonest first."""
        limit = max_frequency if max_frequency > 0 else math.inf
        kept = {each: count for each, count in self._freq.items() if min_frequency < count < limit}
        self._number(sorted(kept, key=lambda each: (-kept[each], isinstance(each, str), each)))
        self._freq = kept

    def reverse(self, class_id: int) -> Any:
        if not self._support_reverse:
            raise ValueError("reverse() needs a vocabulary with support_reverse=True")
        return self._reverse_mapping[class_id]

    def _number(self, categories: Sequence[Hashable]) -> None:
        in_order = [self._unknown_token, *categories]
        self._mapping = {each: number for number, each in enumerate(in_order)}
        self._reverse_mapping = in_order if self._support_reverse else []


class VocabularyProcessor:
    """Turns each document into a fixed number of word ids."""

    def __init__(
        self,
        max_document_length: int,
        min_frequency: int = 0,
        vocabulary: CategoricalVocabulary | None = None,
        tokenizer_fn: Callable[[Iterable[Any]], Iterable[Any]] | None = None,
    ) -> None:
        self.max_document_length, self.min_frequency = max_document_length, min_frequency
        self.vocabulary_ = vocabulary or CategoricalVocabulary()
        self._tokenizer = tokenizer_fn or tokenizer

    def fit(self, raw_documents: Iterable[Any], unused_y: Any = None) -> VocabularyProcessor:
        for words in self._tokenizer(raw_documents):
            for word in words:
                self.vocabulary_.add(word)
        _finish([self.vocabulary_], self.min_frequency)
        return self

    def fit_transform(self, raw_documents: Any, unused_y: Any = None) -> Iterator[np.ndarray]:
        return self.fit(raw_documents).transform(raw_documents)

    def transform(self, raw_documents: Iterable[Any]) -> Iterator[np.ndarray]:
        for words in self._tokenizer(raw_documents):
            ids = np.zeros(self.max_document_length, np.int64)
            for position, word in zip(range(len(ids)), words):
                ids[position] = self.vocabulary_.get(word)
            yield ids

    def reverse(self, documents: Iterable[Iterable[int]]) -> Iterator[str]:
        return (" ".join(map(self.vocabulary_.reverse, ids)) for ids in documents)

    def save(self, filename: str) -> None:
        with tf.gfile.GFile(filename, "wb") as file:
            file.write(pickle.dumps(self))

    @classmethod
    def restore(cls, filename: str) -> VocabularyProcessor:
        with tf.gfile.GFile(filename, "rb") as file:
            return pickle.loads(file.read())


class CategoricalProcessor:
    """Turns rows of categories into rows of ids, with one vocabulary for each column or for all."""

    def __init__(
        self, min_frequency: int = 0, share: bool = False, vocabularies: Any = None
    ) -> None:
        self.min_frequency, self.share, self.vocabularies_ = min_frequency, share, vocabularies

    def freeze(self, freeze: bool = True) -> None:
        for vocabulary in self.vocabularies_:
            vocabulary.freeze(freeze)

    def fit(self, x: Any, unused_y: Any = None) -> CategoricalProcessor:
        for row in _rows(x):
            if self.vocabularies_ is None:
                shared = CategoricalVocabulary()
                self.vocabularies_ = [
                    shared if self.share else CategoricalVocabulary() for _ in row
                ]
            for column, value in enumerate(row):
                if not _is_missing(value):
                    self.vocabularies_[column].add(value)
        _finish(self.vocabularies_, self.min_frequency)
        return self

    def fit_transform(self, x: Any, unused_y: Any = None) -> Iterator[np.ndarray]:
        return self.fit(x).transform(x)

    def transform(self, x: Any) -> Iterator[np.ndarray]:
        self.freeze()
        for row in _rows(x):
            ids = [self.vocabularies_[column].get(value) for column, value in enumerate(row)]
            yield np.array(ids, np.int64)


def _finish(vocabularies: Iterable[CategoricalVocabulary], min_frequency: int) -> None:
    for vocabulary in vocabularies:
        if min_frequency > 0:
            vocabulary.trim(min_frequency)
        vocabulary.freeze()


def _rows(table: Any) -> Any:
    """Iterating over a pandas DataFrame would give the names of its columns."""
    return table.to_numpy() if hasattr(table, "to_numpy") else table


def _is_missing(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)
