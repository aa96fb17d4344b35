"""Turns a SavedModel that holds tables into one of stock ops only. See docs/serving.md."""

from tfra_compat.serving.errors import ExportError
from tfra_compat.serving.export import make_servable

__all__ = ["ExportError", "make_servable"]
