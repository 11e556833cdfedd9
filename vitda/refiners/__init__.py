"""Refiners: they turn a classifier's guesses on the target domain into better pseudo-labels."""

from vitda.refiners.base import NoRefiner, Refiner
from vitda.refiners.consensus import ConsensusRefiner
from vitda.refiners.kmeans import KMeansRefiner
from vitda.refiners.knn import KNNRefiner

__all__ = ["ConsensusRefiner", "KMeansRefiner", "KNNRefiner", "NoRefiner", "Refiner"]
