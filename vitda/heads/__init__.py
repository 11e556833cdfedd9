"""Heads own the classifiers and turn a batch's features into named losses."""

from .adversarial import AdversarialHead
from .base import Batch, Head, self_training_loss
from .source_only import SourceOnlyHead
from .winwin import WinWinHead

__all__ = ["AdversarialHead", "Batch", "Head", "SourceOnlyHead", "WinWinHead", "self_training_loss"]
