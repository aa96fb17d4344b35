"""Asks the planners about each table, and swaps those that have no obstacle."""
