"""What lightsplat raises and warns. Each message names the cause and the remedy."""

import math
from collections.abc import Collection
from numbers import Integral, Real

__all__ = [
    "AnomalyError",
    "InputError",
    "LightsplatError",
    "LightsplatWarning",
    "StorageError",
    "UnsupportedError",
]


class LightsplatError(Exception):
    """A problem that the user can mend. The command line shows it without a traceback."""


class InputError(LightsplatError, ValueError):
    """An argument, an option or a file that cannot be used."""


class UnsupportedError(LightsplatError, RuntimeError):
    """A request that this machine or backend cannot serve, or that passes a stated limit."""


class StorageError(LightsplatError, OSError):
    """A file could not be written. Any earlier file in its place is intact."""


class AnomalyError(LightsplatError, RuntimeError):
    """Training met a fault that it was told not to recover from, or could not."""


class LightsplatWarning(UserWarning):
    """Something was dropped, mended or held back so that work could go on."""


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        listed = ", ".join(repr(choice) for choice in choices)
        raise InputError(f"`{name}` is {value!r}. Choose one of {listed}.")


def require_number(
    name: str, value: object, low: float, high: float = math.inf, *, whole: bool = False
) -> None:
    """Refuse all but a finite number from `low` to `high`, both included."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral if whole else Real)
        or not (low <= float(value) <= high and math.isfinite(value))
    ):
        kind = "a whole number" if whole else "a number"
        bounds = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"`{name}` is {value!r}. It must be {kind} {bounds}.")
