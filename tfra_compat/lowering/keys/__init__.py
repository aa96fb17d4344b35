"""Decides what a table's keys are: ids or whole hashes, and which ids are allowed."""
