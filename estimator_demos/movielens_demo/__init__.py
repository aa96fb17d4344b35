"""Runs `movielens.py`, unedited, with and without the swap: `make demo`."""
