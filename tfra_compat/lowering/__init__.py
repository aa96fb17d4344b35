"""Rewrites a graph so that its embedding variables are hash tables. See docs/architecture.md."""

import tfra_compat.native  # noqa: F401  The passes need the ops' definitions.
