"""What the backbone makes of the unaugmented images at one step."""

from functools import cached_property, partial

import torch
from torch import Tensor

from ..data.sampling import stratified_sample
from .baseline import sample_of
from .bridge import Bridge, find_bridge
from .checkpoints import Checkpoints
from .inference import Encoder
from .setup import Setup
from .signals import deviation

# Source images for the first probe and for later ones: (at least this many a class, or in all).
FIRST_SAMPLE = (100, 3000)
LATER_SAMPLE = (16, 500)
# Source images on which each edit is tried.
_TRIAL_IMAGES = 32


class Survey:
    """The tokens of a source sample and of the whole target. A resumed run finds them in ``checkpoints``.

    Attributes:
        indices: Of the source's sample, ``[S]``.
        labels: Its classes, ``[S]``.
        source: Its tokens, ``[S, T, D]``.
        target: The target's tokens, ``[N, T, D]``.
    """

    def __init__(
        self, setup: Setup, checkpoints: Checkpoints | None, step: int, sample: tuple[int, int]
    ) -> None:
        self.step, self._data, self._world = step, setup.data, setup.runtime.world
        self._encoder = Encoder(setup.backbone, setup.data.preprocessing, setup.runtime)
        self._memo = partial(checkpoints.memo, step) if checkpoints else None
        self.indices = stratified_sample(setup.data.source.labels, *sample)
        self.labels = setup.data.source.labels[self.indices].to(setup.runtime.device)
        self.source = setup.data.source.tokens(self._encoder, self.indices, memo=self._memo)
        self.target = setup.data.target.tokens(self._encoder, memo=self._memo)

    @property
    def is_finite(self) -> bool:
        """Whether all tokens are."""
        return bool(self.source.isfinite().all() and self.target.isfinite().all())

    @cached_property
    def monitored(self) -> Tensor | None:
        """The monitor's tokens ``[M, T, D]``, which are often the target's own."""
        monitor, target = self._data.monitor, self._data.target
        if monitor is None:
            return None
        is_target = (monitor.count, monitor.checksum) == (target.count, target.checksum)
        return self.target if is_target else monitor.tokens(self._encoder, memo=self._memo)

    def find_bridge(self, offset: Tensor) -> Bridge:
        """Return the edits that move source images along the domains' ``offset`` ``[D]``."""
        source, unit = self._data.source, deviation(self.source[:, 0])
        indices = sample_of(source.count, _TRIAL_IMAGES)

        def mean_after(edits: Bridge) -> Tensor:
            return self._world.agree(source.tokens(self._encoder, indices, edits)[:, 0].mean(dim=0) / unit)

        return find_bridge(offset, mean_after)

    def source_with(self, bridge: Bridge) -> tuple[Tensor, Tensor]:
        """Return the source's tokens ``[M, T, D]`` and labels ``[M]``, with images edited by ``bridge``."""
        if not bridge:
            return self.source, self.labels
        source = self._data.source
        indices = stratified_sample(source.labels, *LATER_SAMPLE)
        edited, labels = source.tokens(self._encoder, indices, bridge, self._memo), source.labels[indices]
        return torch.cat([self.source, edited]), torch.cat([self.labels, labels.to(self.labels)])
