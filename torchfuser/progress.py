"""Progress bars, which appear only on a terminal, and only once a wait has become long."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
QUIET_SECONDS = 2.0


def progress(items: Iterable[Item], doing: str, total: int) -> Iterable[Item]:
    return tqdm(items, f"torchfuser: {doing}", total, leave=False, disable=None, delay=QUIET_SECONDS, unit="")
