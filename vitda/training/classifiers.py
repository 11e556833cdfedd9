"""Set a head's classifiers from linear fits, the same in every process."""

import torch.nn.functional as F
from torch import Tensor, nn

from .probe import fit_joint_probe, fit_probe
from .setup import Setup


class Classifiers:
    """Fits the last layers of the classifiers of ``setup``'s head."""

    def __init__(self, setup: Setup) -> None:
        self._head, self._world = setup.head, setup.runtime.world
        self._num_classes = len(setup.data.classes)

    @property
    def are_one(self) -> bool:
        """Whether the source's classifier is also the one that predicts."""
        return _split(self._head.classifier())[1] is _split(self._head.source_classifier())[1]

    def fit_source(self, source: Tensor, labels: Tensor) -> None:
        """Fit those that learn from the source alone, given its tokens ``[S, T, D]`` and labels ``[S]``."""
        inputs = [(self._head.source_classifier(), source[:, 0])]
        if not self.are_one and not self._head.needs_pseudo_labels:
            inputs.append((self._head.classifier(), source[:, -1]))
        for classifier, features in inputs:
            prefix, last = _split(classifier)
            self._assign(last, fit_probe(prefix(features), self._one_hot(labels)))

    def fit_both(self, source: Tensor, labels: Tensor, target: Tensor, pseudo_labels: Tensor) -> None:
        """Fit the predicting one to the source and to ``target`` ``[N, T, D]`` with labels ``[N, C]``."""
        prefix, last = _split(self._head.classifier())
        source, target = prefix(source[:, -1]), prefix(target[:, -1])
        self._assign(last, fit_joint_probe(source, self._one_hot(labels), target, pseudo_labels))

    def _one_hot(self, labels: Tensor) -> Tensor:
        return F.one_hot(labels, self._num_classes).float()

    def _assign(self, linear: nn.Linear, fitted: tuple[Tensor, Tensor]) -> None:
        for parameter, value in zip((linear.weight, linear.bias), fitted, strict=True):
            parameter.copy_(self._world.agree(value))


def _split(classifier: nn.Module) -> tuple[nn.Module, nn.Linear]:
    """Return a classifier's earlier layers and its last."""
    *earlier, last = classifier if isinstance(classifier, nn.Sequential) else [classifier]
    if not isinstance(last, nn.Linear) or last.bias is None:
        raise TypeError(
            "The probe needs a classifier that ends in nn.Linear with a bias. Or set probe=False."
        )
    return nn.Sequential(*earlier), last
