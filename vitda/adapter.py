"""The front of the library: it puts the parts together."""

import copy
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from .backbones import wrap
from .data.augment import Augment
from .data.imageset import Images, ImageSet
from .data.preprocessing import Preprocessing
from .heads import AdversarialHead, Head, WinWinHead
from .model import ImageClassifier, Model
from .refiners import ConsensusRefiner, Refiner
from .results import Metrics, Predictions
from .saving import flatten_classifier, load_model, save_model
from .training.baseline import Baseline
from .training.callbacks import Callback
from .training.checkpoints import Checkpoints
from .training.device import Runtime
from .training.distributed import is_writer
from .training.domains import TrainingData, Transform, refuse_unreadable
from .training.history import History
from .training.loop import Run
from .training.randomness import reseed
from .training.schedule import Schedule
from .training.selection import Selector, StructureSelector
from .training.setup import Setup

logger = logging.getLogger(__name__)

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"


class Adapter:
    """Adapts a ViT from labelled source images to unlabelled target images.

    Args:
        backbone: A ``DualTokenViT`` or ``ViTFeatures``, or a timm model or name, of which a plain ViT
            becomes the former and any other network the latter.
        head: The method. The default is ``WinWinHead``, or ``AdversarialHead`` on ``ViTFeatures``.
        refiner: Turns the target's features and guesses into pseudo-labels.
        schedule: How long and how fast to train.
        selector: Scores the weights at each review, without target labels.
        transform: The training augmentation: an ``Augment``, or a callable from a PIL image to a PIL image
            or an unnormalised tensor, such as a torchvision transform.
        device: The default is CUDA, else MPS, else the CPU.
        precision: ``"bf16"``, ``"fp16"`` or ``"fp32"``. The default is the device's fastest.
        seed: Decides all that is random.
        crop_pct: The share of an image's shorter side that prediction sees. The default is the backbone's.
        callbacks: ``Callback`` objects, which are told of each step and review.

    Attributes:
        history: The losses and scores of the last ``fit``.
        baseline: What the source-only model made of that ``fit``'s images, for the report; or ``None``.

    Example:
        >>> adapter = Adapter().fit("photos/", "sketches/")
        >>> adapter.predict("new_sketches/").to_csv("labels.csv")
    """

    def __init__(
        self,
        backbone: nn.Module | str | None = None,
        head: Head | None = None,
        *,
        refiner: Refiner | None = None,
        schedule: Schedule | None = None,
        selector: Selector | None = None,
        transform: Transform | None = None,
        device: str | torch.device | None = None,
        precision: str | torch.dtype | None = None,
        seed: int = 0,
        crop_pct: float | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        for name, part in {
            "head": head,
            "refiner": refiner,
            "selector": selector,
            "transform": transform,
        }.items():
            if isinstance(part, type) or not (part is None or callable(part)):
                raise TypeError(
                    f"{name} must be an object that can be called, not {part!r}. Is a () missing?"
                )
        if not (head is None or isinstance(head, Head)):
            raise TypeError(f"head must be a vitda.Head, such as WinWinHead(), not {type(head).__name__}.")
        if not (isinstance(callbacks, Sequence) and all(isinstance(item, Callback) for item in callbacks)):
            raise TypeError(f"callbacks must be a list of vitda.Callback objects, not {callbacks!r}.")
        self.callbacks = list(callbacks)
        self.runtime = Runtime.choose(device, precision)
        self.backbone = wrap(DEFAULT_BACKBONE if backbone is None else backbone)
        self.head = (
            head if head is not None else WinWinHead() if self.backbone.num_tokens == 2 else AdversarialHead()
        )
        if self.head.num_tokens > self.backbone.num_tokens:
            raise TypeError(f"{type(self.head).__name__} needs two tokens: use DualTokenViT, on a plain ViT.")
        defaults = _default_parts()
        self.refiner: Refiner = defaults["refiner"] if refiner is None else refiner
        self.schedule = Schedule() if schedule is None else schedule
        self.selector: Selector = defaults["selector"] if selector is None else selector
        self.transform: Transform = defaults["transform"] if transform is None else transform
        self.seed = seed
        config = getattr(self.backbone.model, "pretrained_cfg", {})
        self.preprocessing = Preprocessing.of(config, self.backbone.image_size, crop_pct)
        self.history = History()
        self.baseline: Baseline | None = None
        self._model: Model | None = None

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the outputs."""
        return self.model.classes

    def fit(
        self,
        source: Images,
        target: Images,
        *,
        monitor: Images | None = None,
        run_dir: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Train the backbone and the head in place. If this fails, the backbone is left as it was.

        Args:
            source: Labelled images.
            target: Images of the new domain. Their labels, if any, are never read.
            monitor: Labelled images that are scored for ``history`` and influence nothing.
            run_dir: A folder for checkpoints, from which the same call resumes.
        """
        device = self.runtime.device
        with self.runtime.isolated(self.seed):
            source_set, target_set = ImageSet(source, labelled=True), ImageSet(target, labelled=False)
            monitor_set = None if monitor is None else ImageSet(monitor, labelled=True)
            backbone = self.backbone.to(device, torch.float32).with_tokens(self.head.num_tokens)
            self.schedule.check(backbone.depth, self.runtime.world.size)
            backbone.spec.check(backbone.model)
            reseed(device, self.seed, "data")
            data = TrainingData.read(
                source_set, target_set, monitor_set, self.preprocessing, self.transform, self.runtime.world
            )
            reseed(device, self.seed, "head")
            self.head.build(backbone.num_features, len(data.classes))
            flatten_classifier(self.head.classifier())
            setup = Setup(
                backbone=backbone,
                head=self.head.to(device),
                data=data,
                refiner=self.refiner,
                selector=self.selector,
                schedule=self.schedule,
                runtime=self.runtime,
                seed=self.seed,
                callbacks=self.callbacks,
            )
            run = Run(setup, None if run_dir is None else Checkpoints(run_dir, setup, _default_parts()))
            self.history, self.baseline = run.train(), run.findings.baseline
        classifier = copy.deepcopy(self.head.eval().classifier())
        self._model = Model(backbone.eval(), classifier, self.preprocessing, data.classes)
        return self

    def predict(self, images: Images) -> Predictions:
        """Classify each image by itself. One that can't be read is logged and gets no label."""
        imageset = ImageSet(images, labelled=False)
        (predictions,) = self.predict_batches(imageset, len(imageset))
        return predictions

    def predict_batches(self, images: Images, batch_size: int = 2048) -> Iterator[Predictions]:
        """Yield the rows of :meth:`predict`, ``batch_size`` at a time, keeping none of them in memory."""
        if batch_size < 1:
            raise ValueError(f"batch_size must be 1 or more, not {batch_size}.")
        imageset, start = ImageSet(images, labelled=False), 0
        unreadable: list[str] = []
        batches = self.model.run(imageset, self.runtime, batch_size, seed=self.seed, classify=True)
        for probabilities, errors in batches:
            unreadable.extend(errors.values())
            if len(unreadable) == len(imageset):
                refuse_unreadable(unreadable)
            for message in errors.values():
                logger.warning(message)
            yield Predictions(imageset.paths[start : start + batch_size], self.classes, probabilities, errors)
            start += batch_size

    def evaluate(self, labelled: Images) -> Metrics:
        """Score the model on labelled images, whose classes are matched by name."""
        imageset = ImageSet(labelled, labelled=True)
        labels = imageset.label_indices(self.classes)
        return Metrics.of(self._run_all(imageset, classify=True).argmax(dim=1), labels, self.classes)

    def embed(self, images: Images) -> Tensor:
        """Return the features ``[N, D]`` that the classifier reads."""
        return self._run_all(ImageSet(images, labelled=False), classify=False)

    def classifier(self) -> nn.Module:
        """Return a copy of the model as a module: normalised images ``[B, 3, H, W]`` to logits ``[B, C]``."""
        return copy.deepcopy(ImageClassifier(self.model.backbone, self.model.classifier)).eval()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that prediction needs into the folder ``path``, leaving other files there alone."""
        if is_writer():
            save_model(self.model, self.history, self.baseline, path)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        precision: str | torch.dtype | None = None,
    ) -> Self:
        """Open a saved model. A further ``fit`` starts from its backbone, with the default method."""
        runtime = Runtime.choose(device, precision)
        with runtime.isolated(0):
            runtime.world.collect(None)  # The writing process may still be in save.
        model, history, baseline = load_model(path)
        adapter = cls(model.backbone.to(runtime.device), device=runtime.device, precision=runtime.dtype)
        model.classifier.to(runtime.device)
        adapter._model, adapter.history, adapter.baseline = model, history, baseline
        return adapter

    @property
    def model(self) -> Model:
        """The trained backbone and classifier, with their preprocessing and class names."""
        if self._model is None:
            raise RuntimeError("This Adapter has no model yet: call fit, or Adapter.load.")
        return self._model

    def _run_all(self, images: ImageSet, *, classify: bool) -> Tensor:
        ((results, errors),) = self.model.run(
            images, self.runtime, len(images), seed=self.seed, classify=classify
        )
        refuse_unreadable(list(errors.values()))
        return results


def _default_parts() -> dict[str, Any]:
    return {"refiner": ConsensusRefiner(), "selector": StructureSelector(), "transform": Augment()}
