"""The checks of `tfra-compat doctor`."""
