"""Adapt Vision Transformers to a new image domain without target labels."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from . import recipes as recipes
    from .api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `vitda --help` shouldn't wait for.
    if name in ("api", "recipes"):
        return importlib.import_module(f".{name}", __name__)
    # Not any name: `from . import x` asks here first, while the API's own modules are being imported.
    if name[0].isupper() or name in ("__all__", "export_onnx", "write_csv", "write_report"):
        api = importlib.import_module(".api", __name__)
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__getattr__("__all__"), "recipes"]
