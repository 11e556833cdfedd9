"""A new method as one head: Minimum Class Confusion (Jin et al., ECCV 2020).

python examples/mcc_head.py photos/ sketches/

Mixed precision, several GPUs, resuming and selection come from fit. The saved model loads without this file.
"""

import sys

import torch

from vitda import Adapter, Head


class MCCHead(Head):
    """Penalises target predictions that are torn between classes."""

    def __init__(self, temperature=2.5):
        super().__init__()
        self.temperature = temperature

    def forward(self, batch):
        """Return the ``source`` and ``confusion`` losses of features ``[B, D]``."""
        probabilities = (self.classifier()(batch.target) / self.temperature).softmax(dim=1)
        weights = 1 + torch.exp(-torch.special.entr(probabilities.detach()).sum(dim=1, keepdim=True))
        confusion = probabilities.T @ (weights * probabilities)  # [C, C]; surer images count more.
        on_diagonal = confusion.diagonal() / confusion.sum(dim=1).clamp(min=1e-12)
        return self.source_losses(batch.source, batch.labels) | {"confusion": 1 - on_diagonal.mean()}


if __name__ == "__main__":
    source, target = sys.argv[1:]
    adapter = Adapter(head=MCCHead()).fit(source, target)
    print(adapter.history.selection["reason"])
    adapter.save("model/")
