"""`tf.contrib.learn.ModeKeys`."""

from __future__ import annotations


class ModeKeys:
    """The values of `tf.estimator.ModeKeys`, whose PREDICT is INFER here."""

    TRAIN = "train"
    EVAL = "eval"
    INFER = "infer"

    @classmethod
    def validate(cls, key: str) -> None:
        if key not in (cls.TRAIN, cls.EVAL, cls.INFER):
            raise ValueError(f"{key!r} is not a mode")
