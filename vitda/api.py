"""The names that ``vitda`` exports."""

from .adapter import Adapter
from .backbones import DualFeatures, DualTokenViT, ViTFeatures
from .data.augment import Augment
from .data.decode import UnreadableImageError
from .data.folders import MissingLabelsError
from .data.imageset import ImageSet
from .export import export_onnx
from .heads import AdversarialHead, Batch, Head, SourceOnlyHead, WinWinHead
from .losses import AdversarialLoss, CDANLoss, CentroidLoss, ContrastiveLoss, DANNLoss, MMDLoss
from .refiners import ConsensusRefiner, KMeansRefiner, KNNRefiner, NoRefiner
from .report import Verdict, write_report
from .results import Metrics, Predictions, write_csv
from .training.callbacks import Callback
from .training.history import History
from .training.schedule import Schedule
from .training.selection import Candidate, LastSelector, StructureSelector

__all__ = [
    "Adapter",
    "AdversarialHead",
    "AdversarialLoss",
    "Augment",
    "Batch",
    "CDANLoss",
    "Callback",
    "Candidate",
    "CentroidLoss",
    "ConsensusRefiner",
    "ContrastiveLoss",
    "DANNLoss",
    "DualFeatures",
    "DualTokenViT",
    "Head",
    "History",
    "ImageSet",
    "KMeansRefiner",
    "KNNRefiner",
    "LastSelector",
    "MMDLoss",
    "Metrics",
    "MissingLabelsError",
    "NoRefiner",
    "Predictions",
    "Schedule",
    "SourceOnlyHead",
    "StructureSelector",
    "UnreadableImageError",
    "Verdict",
    "ViTFeatures",
    "WinWinHead",
    "export_onnx",
    "write_csv",
    "write_report",
]
