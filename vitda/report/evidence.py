"""Run the model over both domains once, and keep what the report needs."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..adapter import Adapter
from ..data.cache import decode_blocks, pixel_keys
from ..data.imageset import Images, ImageSet
from ..data.sampling import stratified_sample
from ..progress import progress_bar
from ..training.baseline import SAMPLE, Baseline, sample_of, source_likeness
from ..training.distributed import is_writer
from ..training.domains import refuse_unreadable
from ..training.history import History
from ..training.inference import Encoder

logger = logging.getLogger(__name__)

# Source images to read: (at least this many a class, or in all).
_SOURCE_SAMPLE = (4, SAMPLE)


@dataclass(frozen=True)
class Seen:
    """What the model makes of one domain's readable images.

    Attributes:
        images: The whole set.
        indices: The images' places in it, ``[N]``.
        keys: Their ``pixel_keys``, ``[N]``.
        labels: Their true classes ``[N]``, if known.
        predicted: The model's classes, ``[N]``.
        confidence: The probability that it gives them, ``[N]``.
        token_similarity: The cosine between the first and the last token, ``[N]``.
        likeness: For the target, ``source_likeness``, ``[N]``.
        sample: The rows ``[M]`` whose tokens are kept.
        tokens: Those tokens, ``[M, T, D]``.
        errors: Why the other images couldn't be read.
    """

    images: ImageSet
    indices: Tensor
    keys: Tensor
    labels: Tensor | None
    predicted: Tensor
    confidence: Tensor
    token_similarity: Tensor
    likeness: Tensor
    sample: Tensor
    tokens: Tensor
    errors: list[str]

    def __len__(self) -> int:
        return len(self.indices)


@dataclass(frozen=True)
class Evidence:
    """A sample of the source, the whole target, and the run that led to the model.

    Attributes:
        source_counts: The whole source's images by class, ``[C]``.
        before: The baseline's class for each target row ``[N]``, or -1 for an image that it didn't see.
    """

    classes: list[str]
    history: History
    baseline: Baseline | None
    source: Seen
    target: Seen
    source_counts: Tensor
    before: Tensor

    @classmethod
    def gather(cls, adapter: Adapter, source: Images, target: Images, labelled: bool | None) -> Evidence:
        """Read the images, a block at a time. Arguments are as for ``write_report``."""
        classes, baseline = adapter.classes, adapter.baseline
        source_set, target_set = ImageSet(source, labelled=True), ImageSet(target, labelled=labelled)
        source_labels = source_set.label_indices(classes)
        target_labels = _target_labels(target_set, classes, labelled)
        chosen = stratified_sample(source_labels, *_SOURCE_SAMPLE)
        seen_source = _see(adapter, source_set, source_labels, chosen, None)
        seen_target = _see(adapter, target_set, target_labels, torch.arange(len(target_set)), seen_source)
        before = torch.full((len(seen_target),), -1)
        if baseline:
            rows = {key: row for row, key in enumerate(baseline.keys.tolist())}
            found = torch.tensor([rows.get(key, -1) for key in seen_target.keys.tolist()])
            before = baseline.classes[found].long().masked_fill(found < 0, -1)
            if (found >= 0).all():
                # Training pulls every image into some class, so the earlier features show strangers better.
                seen_target = replace(seen_target, likeness=baseline.likeness[found].float())
        counts = source_labels.bincount(minlength=len(classes))
        return cls(classes, adapter.history, baseline, seen_source, seen_target, counts, before)

    @property
    def compared(self) -> Tensor:
        """Which target rows ``[N]`` the baseline saw."""
        return self.before >= 0

    @property
    def changed(self) -> Tensor:
        """Which target rows ``[N]`` it gave another class."""
        return self.compared & (self.before != self.target.predicted)

    @property
    def target_counts(self) -> Tensor:
        """The target's images by predicted class, ``[C]``."""
        return self.target.predicted.bincount(minlength=len(self.classes))


def _target_labels(images: ImageSet, classes: list[str], labelled: bool | None) -> Tensor | None:
    if images.labels is None:
        return None
    if not labelled and len(images.classes) == 1 and images.classes[0].isdigit():
        logger.warning("Reporting without the target's labels: all are %s, a placeholder.", images.classes[0])
        return None
    try:
        return images.label_indices(classes)
    except ValueError as error:
        if labelled:
            raise
        logger.warning("Reporting without the target's labels. %s", error)
        return None


@torch.no_grad()
def _see(
    adapter: Adapter, images: ImageSet, labels: Tensor | None, indices: Tensor, source: Seen | None
) -> Seen:
    """Survey the ``indices`` ``[N]`` of the target, given the ``source``, or else of the source."""
    errors: dict[int, str] = {}
    keys, parts, kept = [], [], []
    sampled = torch.full((len(indices),), source is None).index_fill_(0, sample_of(len(indices)), True)

    def blocks() -> Iterator[Tensor]:
        for block in decode_blocks(images, indices.tolist(), adapter.preprocessing, errors):
            keys.append(pixel_keys(torch.from_numpy(block)))
            yield torch.from_numpy(block)

    done = 0
    with progress_bar("Surveying", len(indices), "image", shown=is_writer()) as bar:
        for tokens in Encoder(adapter.model.backbone, adapter.preprocessing, adapter.runtime)(blocks()):
            confidence, predicted = adapter.model.classifier(tokens[:, -1]).softmax(dim=1).cpu().max(dim=1)
            tokens = tokens.cpu()
            likeness = torch.ones(len(tokens))
            if source and source.labels is not None:
                likeness = source_likeness(source.tokens[:, 0], source.labels, tokens[:, 0])
            parts.append(
                (predicted, confidence, torch.cosine_similarity(tokens[:, 0], tokens[:, -1]), likeness)
            )
            kept.append(tokens[sampled[done : done + len(tokens)]])
            done += len(tokens)
            bar.update(len(tokens))
    messages = [errors[index] for index in sorted(errors)]
    readable = ~torch.isin(indices, torch.tensor(list(errors), dtype=torch.int64))
    if not (readable & sampled).any():
        refuse_unreadable(messages)
    for message in messages:
        logger.warning(message)
    predicted, confidence, similarity, likeness = (
        torch.cat(part)[readable] for part in zip(*parts, strict=True)
    )
    return Seen(
        images=images,
        indices=indices[readable],
        keys=torch.cat(keys)[readable],
        labels=None if labels is None else labels[indices[readable]],
        predicted=predicted,
        confidence=confidence,
        token_similarity=similarity,
        likeness=likeness,
        sample=sampled[readable].nonzero()[:, 0],
        tokens=torch.cat(kept)[readable[sampled]],
        errors=messages,
    )
