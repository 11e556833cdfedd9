"""Wrappers that turn a timm model into a feature extractor."""

from .base import Backbone
from .dual import DualFeatures, DualTokenViT, wrap
from .features import ViTFeatures
from .spec import ModelSpec

__all__ = ["Backbone", "DualFeatures", "DualTokenViT", "ModelSpec", "ViTFeatures", "wrap"]
