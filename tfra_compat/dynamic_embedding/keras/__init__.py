"""TFRA's Keras layers, and its ways to save their models."""

from tfra_compat.dynamic_embedding.keras import callbacks, layers, models

__all__ = ["callbacks", "layers", "models"]
