"""Fewer ops, messages and copies, with the same numbers."""
