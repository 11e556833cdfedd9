"""Refiners: they turn a classifier's guesses on the target domain into better pseudo-labels."""

from .base import NoRefiner, Refiner
from .consensus import ConsensusRefiner
from .kmeans import KMeansRefiner
from .knn import KNNRefiner

__all__ = ["ConsensusRefiner", "KMeansRefiner", "KNNRefiner", "NoRefiner", "Refiner"]
