"""Runs clicks.py on a cluster of local processes."""
