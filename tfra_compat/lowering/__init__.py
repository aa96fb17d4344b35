"""Rewrites a graph so that its embedding variables are hash tables. See docs/architecture.md."""
