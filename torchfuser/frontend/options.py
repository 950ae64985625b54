"""What torch.compile's `mode` and `options` may say."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torchfuser.errors import OptionError

# Inductor's modes trade compile time and safety for speed. Here they are all the same thing.
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite")


@dataclass(frozen=True)
class Options:
    max_plans: int = 12  # per graph with dynamic sizes; the last one covers every size

    def __post_init__(self) -> None:
        if type(self.max_plans) is not int or self.max_plans < 1:
            raise OptionError(f"max_plans must be a positive integer, not {self.max_plans!r}")


def parse_options(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    if mode is not None and mode not in MODES:
        raise OptionError(f"unknown mode {mode!r}; torchfuser knows: {', '.join(MODES)}")
    known = [option.name for option in fields(Options)]
    if unknown := [name for name in options or () if name not in known]:
        raise OptionError(f"unknown option {', '.join(map(repr, unknown))}; torchfuser knows: {', '.join(known)}")
    return Options(**options or {})
