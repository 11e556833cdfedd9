"""A trained model as one ONNX file."""

import json
import os
from dataclasses import asdict

import torch
from torch import Tensor, nn

from . import __version__
from .adapter import Adapter
from .files import replacing
from .training.distributed import is_writer

_OPSET = 18
_MAX_BYTES = 2**31  # Of a protobuf message.


class _Deployed(nn.Module):
    """Maps images ``[B, 3, H, W]`` from 0 to 1 to probabilities ``[B, C]``."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__()
        self.model = adapter.classifier().to("cpu", torch.float32).requires_grad_(False)
        self.mean = nn.Buffer(torch.tensor(adapter.preprocessing.mean)[:, None, None])
        self.std = nn.Buffer(torch.tensor(adapter.preprocessing.std)[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        return self.model((images - self.mean) / self.std).softmax(dim=1)


def export_onnx(adapter: Adapter, path: str | os.PathLike[str]) -> None:
    """Write ``adapter``'s model to ``path``, in fp32, for any batch size and with the normalisation inside.

    The input ``images`` is float32 RGB ``[B, 3, H, W]`` from 0 to 1, and the output ``probabilities`` is
    ``[B, C]``. The metadata has the ``classes``, and the ``preprocessing`` that says how to resize, as JSON.
    """
    if not is_writer():
        return
    module = _Deployed(adapter).eval()
    if sum(weight.nbytes for weight in module.parameters()) >= _MAX_BYTES:
        raise ValueError(
            "An ONNX file holds at most 2 GB. Give adapter.classifier() to torch.onnx.export, which can keep "
            "the weights in a second file."
        )
    example = torch.zeros(2, 3, *adapter.preprocessing.size)
    shapes = ({0: torch.export.Dim("batch")},)
    with torch.autocast("cpu", enabled=False):
        # Traced here, because the ONNX exporter would settle for a fixed batch size if it had to.
        traced = torch.export.export(module, (example,), dynamic_shapes=shapes)
        program = torch.onnx.export(
            traced,
            input_names=["images"],
            output_names=["probabilities"],
            dynamic_shapes=shapes,
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    resizing = {
        key: value for key, value in asdict(adapter.preprocessing).items() if key not in ("mean", "std")
    }
    program.model.metadata_props.update(
        classes=json.dumps(adapter.classes), preprocessing=json.dumps(resizing), vitda=__version__
    )
    with replacing(path) as file:
        file.write(program.model_proto.SerializeToString())
