"""Compiles the native libraries, for setup.py and for a TensorFlow that the package's do not fit.

setup.py imports this before anything is installed, so it depends on the standard library alone.
"""
