"""Look inside a trained model. Target labels only score and colour the results."""

import numpy as np
import torch
import torch.nn.functional as F
from layouts import Task
from results import Record
from sklearn.manifold import TSNE
from torch import Tensor

from vitda import Adapter, ImageSet
from vitda.data.sampling import stratified_sample

_PER_CLASS = 10
_ATTENTION_IMAGES = 4


def sample(images: ImageSet) -> ImageSet:
    """Return a few images of each class, the same on every call."""
    chosen = stratified_sample(images.label_indices(images.classes), _PER_CLASS).tolist()
    return ImageSet([(images.paths[index], (images.labels or [])[index]) for index in chosen])


def accuracy(scores: Tensor, images: ImageSet, classes: list[str]) -> float:
    """Return the share (%) of ``images`` whose class is the highest of ``scores`` ``[N, C]``."""
    return 100 * (scores.argmax(dim=1).cpu() == images.label_indices(classes)).double().mean().item()


@torch.no_grad()
def compare_tokens(adapter: Adapter, task: Task, start: Tensor, tokens: Tensor) -> Record:
    """Compare the target's first and last tokens ``[N, 2, D]``; score each classifier on the other domain."""
    # Short runs leave the similarity too near 1 to read.
    before, distance = (
        1 - F.cosine_similarity(*pairs.cpu().double().unbind(1)).numpy() for pairs in (start, tokens)
    )
    logits = adapter.head.source_classifier()(tokens[:, 0])
    return {
        "start_token_distance": before.mean().item(),
        "token_distance": distance.mean().item(),
        "token_distance_percentiles": np.percentile(distance, range(101)).tolist(),
        "source_classifier_on_target": accuracy(logits, task.target, adapter.classes),
        "target_classifier_on_source": 100 * adapter.evaluate(sample(task.source)).accuracy,
    }


@torch.no_grad()
def attention(adapter: Adapter, task: Task) -> tuple[np.ndarray, Tensor]:
    """Return a few source, then target, images ``[B, H, W, 3]`` and their tokens' maps ``[B, 2, h, w]``."""
    preprocessing = adapter.preprocessing
    pixels = [
        preprocessing.resize(images.load(index * len(images) // _ATTENTION_IMAGES))
        for images in (task.source, task.target)
        for index in range(_ATTENTION_IMAGES)
    ]
    images = preprocessing.centre(torch.from_numpy(np.stack(pixels)))
    maps = adapter.backbone.attention_maps(images.to(adapter.runtime.device)).cpu()
    return (images.permute(0, 2, 3, 1).numpy() * preprocessing.std + preprocessing.mean).clip(0, 1), maps


def tsne(adapter: Adapter, task: Task) -> Record:
    """Return a joint map of both domains' backbone features: for each, rows of x, y and the class."""
    samples = {"source": sample(task.source), "target": sample(task.target)}
    features = F.normalize(adapter.embed(list(samples.values()))).numpy()
    points = TSNE(perplexity=min(30, len(features) / 4), random_state=0).fit_transform(features)
    labels = torch.cat([images.label_indices(adapter.classes) for images in samples.values()])
    rows, split = np.column_stack([points, labels.numpy()]).round(2).tolist(), len(samples["source"])
    return {"source": rows[:split], "target": rows[split:]}
