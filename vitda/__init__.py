"""Adapt Vision Transformers to a new image domain without target labels."""

__version__ = "0.1.0"
