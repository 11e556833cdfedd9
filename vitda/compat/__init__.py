"""A ViT in the shape that other people's domain adaptation code expects."""

from .backbones import Features, TLlibBackbone
from .networks import CDANNetwork, SkadaModule

__all__ = ["CDANNetwork", "Features", "SkadaModule", "TLlibBackbone"]
