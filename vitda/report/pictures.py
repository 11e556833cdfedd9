"""The images that the report shows."""

from dataclasses import dataclass
from pathlib import PurePath

import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..adapter import Adapter
from ..training.baseline import sample_of
from . import plots
from .evidence import Evidence, Seen

_GALLERY = 18
_ATTENDED = 4
_SIDE = 176


@dataclass(frozen=True)
class Card:
    """One image, with its short name and the classes that it was given."""

    picture: str
    name: str
    label: str
    confidence: float
    before: str | None
    truth: str | None
    likeness: float


def galleries(evidence: Evidence) -> dict[str, list[Card]]:
    """Return the least sure target images, a random sample of the changed ones, and the strangest."""
    target, changed = evidence.target, evidence.changed.nonzero()[:, 0]
    rows = {
        "unsure": target.confidence.argsort(stable=True)[:_GALLERY],
        # Not the surest changes, which would flatter the model.
        "changed": changed[sample_of(len(changed), _GALLERY)],
        "strange": target.likeness.argsort(stable=True)[:_GALLERY],
    }
    return {name: [_card(evidence, row) for row in chosen.tolist()] for name, chosen in rows.items()}


@torch.no_grad()
def attention(adapter: Adapter, seen: Seen, classes: list[str]) -> list[tuple[str, list[str]]]:
    """Return a few images' predicted classes, each with the model's view and its tokens' attention on it."""
    preprocessing, backbone = adapter.preprocessing, adapter.model.backbone
    rows = sample_of(len(seen), _ATTENDED).tolist()
    stored = [preprocessing.resize(seen.images.load(int(seen.indices[row]))) for row in rows]
    inputs = preprocessing.centre(torch.stack([torch.tensor(pixels) for pixels in stored]))
    try:
        maps: Tensor = backbone.attention_maps(inputs.to(adapter.runtime.device)).float().cpu()
    except NotImplementedError:
        return []
    (top, left), (height, width) = preprocessing.margins, preprocessing.size
    shown = []
    for row, pixels, tokens in zip(rows, stored, maps, strict=True):
        view = ImageOps.contain(
            Image.fromarray(pixels[top : top + height, left : left + width]), (_SIDE, _SIDE)
        )
        pictures = [view, *(plots.overlay(view, weights) for weights in tokens)]
        shown.append((classes[int(seen.predicted[row])], [plots.data_uri(picture) for picture in pictures]))
    return shown


def _card(evidence: Evidence, row: int) -> Card:
    target, classes = evidence.target, evidence.classes
    index = int(target.indices[row])
    image = target.images.load(index, _SIDE)
    width, height = (max(1, round(_SIDE * side / max(image.size))) for side in image.size)
    return Card(
        picture=plots.data_uri(image.resize((width, height))),
        # The page may be passed on, so it doesn't show where the files are kept.
        name="/".join(PurePath(target.images.paths[index]).parts[-2:]),
        label=classes[int(target.predicted[row])],
        confidence=float(target.confidence[row]),
        before=classes[int(evidence.before[row])] if evidence.changed[row] else None,
        truth=None if target.labels is None else classes[int(target.labels[row])],
        likeness=float(target.likeness[row]),
    )
