"""A trained model: all that prediction needs."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .backbones import Backbone
from .data.cache import decode_blocks
from .data.imageset import ImageSet
from .data.preprocessing import Preprocessing
from .progress import progress_bar
from .training.device import Runtime
from .training.domains import merge_errors
from .training.inference import Encoder


class ImageClassifier(nn.Module):
    """Maps normalised images ``[B, 3, H, W]`` to logits ``[B, C]``."""

    def __init__(self, backbone: Backbone, classifier: nn.Module) -> None:
        super().__init__()
        self.backbone, self.classifier = backbone, classifier

    def forward(self, images: Tensor) -> Tensor:
        """Classify ``images`` ``[B, 3, H, W]`` by the backbone's last token."""
        return self.classifier(self.backbone.tokens(images)[:, -1])


@dataclass(frozen=True)
class Model:
    """A backbone, the classifier of its last token, its input and the names of its outputs."""

    backbone: Backbone
    classifier: nn.Module
    preprocessing: Preprocessing
    classes: list[str]

    @torch.no_grad()
    def run(self, images: ImageSet, runtime: Runtime, *, classify: bool) -> tuple[Tensor, dict[int, str]]:
        """Classify or embed all images, which are decoded a block at a time.

        Returns:
            Probabilities ``[N, C]`` or features ``[N, D]`` on the host, NaN for an unreadable image, and
            those images' errors.
        """
        world, encoder = runtime.world, Encoder(self.backbone, self.preprocessing, runtime)
        world.require_same(images)
        indices = range(world.rank, len(images), world.size)
        errors: dict[int, str] = {}
        parts = []
        with progress_bar("Predicting", len(indices), "image", shown=world.rank == 0) as bar:
            for tokens in encoder(
                map(torch.from_numpy, decode_blocks(images, indices, self.preprocessing, errors))
            ):
                parts.append(self.classifier(tokens[:, -1]).softmax(dim=1) if classify else tokens[:, -1])
                bar.update(len(tokens))
        results = world.assemble(torch.cat(parts), world.owns(torch.arange(len(images)))).cpu()
        errors = merge_errors(errors, world)
        results[list(errors)] = torch.nan
        return results, errors
