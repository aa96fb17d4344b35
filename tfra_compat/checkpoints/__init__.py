"""Reads, inspects and converts checkpoints that hold tables.

See docs/contributing/checkpoint-format.md.
Training never comes through here: the ops save and restore tables themselves.
"""

from tfra_compat.checkpoints.geometry import Geometry
from tfra_compat.checkpoints.key_fields import KeyField, keys_of
from tfra_compat.checkpoints.pool import draw_rows
from tfra_compat.checkpoints.saved_table import Checkpoint, Level, SavedShard, SavedTable

__all__ = [
    "Checkpoint",
    "Geometry",
    "KeyField",
    "Level",
    "SavedShard",
    "SavedTable",
    "draw_rows",
    "keys_of",
]
