"""Stands between each optimiser and its update.

Zero gradients are no skip, as momentum still moves the parameters, and gradients of None break the
Trainer's clipping. So they are dropped at the last moment, inside the optimiser's own `step`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from lightsplat.health.state import trained_by


class Gate:
    """While it is shut, an optimiser's step finds no gradients.

    Args:
        judge: Called once the gradients are complete. It may shut the gate.
        after_update: Called when an optimiser has stepped.
    """

    def __init__(
        self, judge: Callable[[Optimizer], None], after_update: Callable[[Optimizer], None]
    ) -> None:
        self._judge, self._after_update = judge, after_update
        self.shut = False
        self.updating = False  # whether an update has begun and not ended
        self._handles: dict[Optimizer, tuple[Any, Any]] = {}

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            if optimizer not in self._handles:
                self._handles[optimizer] = (
                    optimizer.register_step_pre_hook(self._before),
                    optimizer.register_step_post_hook(self._after),
                )

    def detach(self) -> None:
        for before, after in self._handles.values():
            before.remove()
            after.remove()
        self._handles = {}

    @torch.compiler.disable
    def _before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        positional = len(args) > 1 and callable(args[1])
        closure = args[1] if positional else kwargs.get("closure")
        if closure is None:
            self._pass(optimizer)
            return None

        def closure_then_gate() -> Any:
            loss = closure()
            self._pass(optimizer)
            return loss

        if positional:
            return (args[0], closure_then_gate, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_then_gate}

    def _pass(self, optimizer: Optimizer) -> None:
        self._judge(optimizer)
        self.updating = not self.shut
        if self.shut:
            for param in trained_by(optimizer):
                param.grad = None

    @torch.compiler.disable
    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        self.updating = False
        self._after_update(optimizer)
