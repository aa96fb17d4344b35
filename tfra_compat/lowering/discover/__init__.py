"""Finds a graph's tables, and every op that uses their variables."""
