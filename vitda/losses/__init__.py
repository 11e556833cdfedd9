"""Alignment losses. Each is a plain module that computes in float32."""

from .adversarial import AdversarialLoss, CDANLoss, DANNLoss
from .centroid import CentroidLoss
from .contrastive import ContrastiveLoss
from .mmd import MMDLoss
from .reversal import ramp, reverse_gradient

__all__ = [
    "AdversarialLoss",
    "CDANLoss",
    "CentroidLoss",
    "ContrastiveLoss",
    "DANNLoss",
    "MMDLoss",
    "ramp",
    "reverse_gradient",
]
