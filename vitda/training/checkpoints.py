"""Keep a run's state on disk, and hand it back only to the same run."""

import contextlib
import hashlib
import logging
import os
import pickle
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..files import replacing
from .identity import FIRST_DEFAULTS, Identity, checksum
from .setup import Setup

logger = logging.getLogger(__name__)

FORMAT = 1
CHECKPOINT_FILE = "vitda-checkpoint.pt"
_MEMO_FILE = "vitda-encoded-{}.safetensors"
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    pickle.UnpicklingError,
    EOFError,
    RuntimeError,
    KeyError,
    ValueError,
)


class Checkpoints:
    """The checkpoint in ``folder`` of the run that ``setup`` describes, before its first step.

    ``default_parts`` are what the run would use for a ``refiner``, ``selector`` or ``transform`` of ``None``.
    """

    def __init__(
        self, folder: str | os.PathLike[str], setup: Setup, default_parts: Mapping[str, object]
    ) -> None:
        self.path = Path(folder).expanduser() / CHECKPOINT_FILE
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.world = setup.runtime.world
        self.identity = Identity.of(setup, default_parts)
        self._backbone, self._head, self._runtime = setup.backbone, setup.head, setup.runtime

    def save(self, state: dict[str, Any]) -> None:
        """Replace the checkpoint in one move."""
        if self.world.rank == 0:
            header = {
                "format": FORMAT,
                "identity": self.identity.settings,
                "defaults": self.identity.defaults,
            }
            with replacing(self.path) as file:
                try:
                    torch.save(header | {"state": state}, file)
                except RuntimeError as error:
                    # After a full disk or Ctrl-C, torch fails again as it closes the archive.
                    raise error.__context__ or error from None
            for path in self.path.parent.glob(_MEMO_FILE.format("?" * 32)):
                path.unlink()

    def memo(self, step: int, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """Return ``compute()`` for the weights at ``step``, and keep it on disk until the next checkpoint."""
        key = repr((self.identity.settings, self._runtime.dtype, step, name))
        path = self.path.with_name(_MEMO_FILE.format(hashlib.sha256(key.encode()).hexdigest()[:32]))
        kept = None
        with contextlib.suppress(FileNotFoundError, safetensors.SafetensorError):
            kept = safetensors.torch.load(path.read_bytes())["tokens"]
        if all(self.world.collect(kept is not None)) and kept is not None:
            return kept.to(self._runtime.device)
        tokens = compute()
        if self.world.rank == 0:
            with replacing(path) as file:
                file.write(safetensors.torch.save({"tokens": tokens.cpu()}))
        return tokens

    def load(self) -> dict[str, Any] | None:
        """Return the saved state, on the host, or ``None`` if the run is new."""
        found = self.world.collect(self.path.exists())
        if not found[0]:
            return None
        if not all(found):
            raise ValueError(f"To resume, every machine needs {self.path}. Copy it, or use a shared folder.")
        try:
            with zipfile.ZipFile(self.path) as archive:  # torch.load doesn't check the contents.
                if archive.testzip():
                    raise zipfile.BadZipFile
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
            version = saved["format"]
        except _DAMAGE as error:
            raise ValueError(f"{self.path} is damaged. Delete it to train from the start.") from error
        if version > FORMAT:
            raise ValueError(f"{self.path} has format {version}, which needs a newer vitda.")
        self._require_same_run(saved)
        return saved["state"]

    def _require_same_run(self, saved: dict[str, Any]) -> None:
        # A fit that ended left its selected weights in the backbone, and may be asked for again.
        best, settings = saved["state"]["best"], self.identity.settings
        finished = best and checksum(list(best["backbone"].values())) == settings["backbone weights"]
        if finished or self._began_without_flags(saved):
            # The checkpoint goes on naming the weights that the run began with.
            settings["backbone weights"] = saved["identity"]["backbone weights"]
        differences = self.identity.differences(
            Identity(saved["identity"], saved.get("defaults", FIRST_DEFAULTS))
        )
        refused = [difference.text for difference in differences if not difference.left_open]
        changed = [difference.text for difference in differences]
        if not refused and _shapes(saved["state"]["weights"]["head"]) != _shapes(self._head.state_dict()):
            refused = changed or ["layers in the head"]
        if refused:
            raise ValueError(
                f"{self.path} is from a run with other {', '.join(refused)}. "
                "Give the same to resume it, or use a new folder."
            )
        if changed:
            logger.warning("Resuming with this release's defaults for %s.", ", ".join(changed))

    def _began_without_flags(self, saved: dict[str, Any]) -> bool:
        """Say whether the run began with these weights, in the first release, whose state had no flags."""
        weights = self._backbone.weights()
        state = weights.get("_extra_state")
        if "defaults" in saved or state is None or not state.ndim or not state[1]:  # The second is `masked`.
            return False
        first = checksum(list((weights | {"_extra_state": state[0]}).values()))
        return first == saved["identity"]["backbone weights"]


def _shapes(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value.shape for name, value in state.items()}
