"""Lets a caller see what `rasterization()` is given, before any kernel runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

# "arguments" are those of the call. "gradients" are what reached its "colors" and "alphas".
Render = dict[str, Any]
Listener = Callable[[Render], None]

_listeners: list[Listener] = []


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Call `listener` before each forward pass, and again, with gradients, before its backward."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def is_heard() -> bool:
    return bool(_listeners)


def announce(arguments: dict[str, Any]) -> Callable[[Tensor, Tensor], None] | None:
    """Returns what to give the colours and alphas to, if anyone is listening."""
    if not _listeners:
        return None
    render: Render = {"arguments": arguments, "gradients": {}}
    listeners = list(_listeners)

    def tell() -> None:
        for listener in listeners:
            listener(render)

    def follow(name: str, output: Tensor) -> None:
        def arrive(gradient: Tensor | None) -> None:
            if gradient is not None:
                render["gradients"][name] = gradient
                tell()

        if output.requires_grad:
            output.register_hook(arrive)

    def follow_outputs(colors: Tensor, alphas: Tensor) -> None:
        follow("colors", colors)
        follow("alphas", alphas)

    tell()
    return follow_outputs
