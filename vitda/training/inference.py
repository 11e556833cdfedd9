"""Run a backbone over many images."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones import Backbone
from ..data.preprocessing import Preprocessing
from ..data.transfer import to_device
from .device import Runtime
from .lanes import lanes_for

_ACCELERATOR_BATCH = 128


class Encoder:
    """A backbone as it is now, in evaluation mode, with its matrix weights cast once.

    Attributes:
        batch_size: Images per forward pass. A shorter batch is padded, since kernels for other sizes round
            differently and an image's result would depend on how many came with it.
    """

    def __init__(self, backbone: Backbone, preprocessing: Preprocessing, runtime: Runtime) -> None:
        self.preprocessing, self.runtime = preprocessing, runtime
        self.backbone = runtime.cast_copy(backbone.to(runtime.device)).eval()
        self.lanes = lanes_for(runtime.device)
        self.batch_size = _ACCELERATOR_BATCH
        if runtime.device.type == "cpu":
            (self.batch_size,) = self.lanes.map(lambda backbone: backbone.cpu_chunk, [self.backbone])

    def __call__(self, blocks: Iterable[Tensor]) -> Iterator[Tensor]:
        """Turn blocks of stored uint8 images ``[n, H', W', 3]`` into float32 tokens ``[B, T, D]``."""
        waiting = torch.empty(0, *self.preprocessing.stored_shape, dtype=torch.uint8)
        for block in blocks:
            waiting = torch.cat([waiting, block]) if len(waiting) else block
            whole = len(waiting) - len(waiting) % self.batch_size
            if whole:
                yield self._encode_all(waiting[:whole])
                waiting = waiting[whole:]
        if len(waiting):
            yield self._encode_all(F.pad(waiting, (0,) * 7 + (self.batch_size - len(waiting),)))[
                : len(waiting)
            ]
        # Lets the caller join the results even when this process has no images.
        yield torch.empty(0, self.backbone.num_tokens, self.backbone.num_features, device=self.runtime.device)

    def _encode_all(self, pixels: Tensor) -> Tensor:
        return torch.cat(self.lanes.map(self._encode, pixels.split(self.batch_size)))

    @torch.no_grad()
    def _encode(self, pixels: Tensor) -> Tensor:
        images = self.preprocessing.centre(to_device(pixels, self.runtime.device))
        with self.runtime.autocast():
            return self.backbone.tokens(images).float()
