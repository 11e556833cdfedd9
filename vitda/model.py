"""A trained model: all that prediction needs."""

from collections.abc import Iterator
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

    def run(
        self, images: ImageSet, runtime: Runtime, batch_size: int, *, seed: int, classify: bool
    ) -> Iterator[tuple[Tensor, dict[int, str]]]:
        """Classify or embed the images, which are decoded a block at a time.

        Yields:
            For each ``batch_size`` images, probabilities ``[B, C]`` or features ``[B, D]`` on the host, NaN
            for an unreadable image, and those images' errors by their rows.
        """
        world = runtime.world
        with runtime.isolated(seed):
            encoder = Encoder(self.backbone, self.preprocessing, runtime)
            world.require_same(images)
        with progress_bar("Predicting", len(images), "image", shown=world.rank == 0) as bar:
            for start in range(0, len(images), batch_size):
                rows = torch.arange(start, min(start + batch_size, len(images)))
                errors: dict[int, str] = {}
                blocks = decode_blocks(images, rows[world.owns(rows)].tolist(), self.preprocessing, errors)
                # Left before each yield, so that the caller's code runs in the caller's own modes.
                with runtime.isolated(seed + start), torch.no_grad():
                    parts = []
                    for tokens in encoder(map(torch.from_numpy, blocks)):
                        features = tokens[:, -1]
                        parts.append(self.classifier(features).softmax(dim=1) if classify else features)
                        bar.update(len(tokens) * world.size)
                    results = world.assemble(torch.cat(parts), world.owns(rows)).cpu()
                    errors = {index - start: text for index, text in merge_errors(errors, world).items()}
                    results[list(errors)] = torch.nan
                yield results, errors
