"""A GraphDef to search, match and edit. Lowering and serving both build on it."""

import tfra_compat.native  # noqa: F401  Edits need the definitions of our ops.
