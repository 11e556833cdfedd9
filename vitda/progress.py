"""Progress bars, which ``TQDM_DISABLE=1`` turns off."""

from typing import Any

from tqdm.auto import tqdm


def progress_bar(description: str, total: int, unit: str, *, shown: bool, **options: Any) -> tqdm:
    """Return a bar that appears once its work has taken a second, and by default leaves no line behind."""
    # An explicit disable=False would override the user's environment.
    options = {"leave": False, "delay": 1, "mininterval": 1} | options | ({} if shown else {"disable": True})
    return tqdm(desc=description, total=total, unit=unit, **options)
