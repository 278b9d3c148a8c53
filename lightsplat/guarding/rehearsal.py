"""Runs a training step again, with the same batch and randomness, and leaves no trace of it."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightsplat import _run
from lightsplat.distributed.backward import cut_graph
from lightsplat.distributed.layout import is_fsdp
from lightsplat.distributed.ranks import Ranks
from lightsplat.guarding.reading import Turn
from lightsplat.health import batches, scan
from lightsplat.health.faults import describe_values
from lightsplat.health.incidents import Origin
from lightsplat.health.randomness import Randomness, own_generators
from lightsplat.health.state import BufferBackup, TrainingState
from lightsplat.health.tracing import Tracer, storage_key, written_by
from lightsplat.rendering.exchange import take_anchors


@dataclass
class Outcome:
    """What a re-run step did."""

    losses: list[float] = field(default_factory=list)
    graphless: bool = False
    gradient_norm: float = 0.0
    error: str | None = None
    origin: Origin | None = None  # of its first fault, if it was traced

    @property
    def loss(self) -> float:
        return sum(self.losses) / len(self.losses) if self.losses else 0.0

    @property
    def faulty(self) -> bool:
        return self.graphless or not math.isfinite(self.loss + self.gradient_norm)


def rehearse(trainer: Trainer, state: TrainingState, turn: Turn, *, trace: bool = False) -> Outcome:
    module, outcome = trainer.lightning_module, Outcome()
    if not _run.takes_batches(module):
        return Outcome(error="`training_step` draws its own batches")
    tracer = _tracer(state, turn) if trace else None

    def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        outcome.losses.append(float(loss.detach().sum()))
        outcome.graphless |= not loss.requires_grad
        if tracer is not None and outcome.origin is None:
            if not math.isfinite(outcome.losses[-1]):
                outcome.origin = tracer.blame(loss) or Origin("unknown")
            elif not loss.requires_grad:
                place = tracer.last_place
                outcome.origin = Origin("loss", "the loss", file=place.file, line=place.line)
            tracer.watch_graph(loss)
        if is_fsdp(trainer) and Ranks(trainer.world_size).any(not loss.requires_grad):
            cut_graph(trainer, loss.clone())
        elif (anchored := sum(take_anchors(), loss)).requires_grad:
            module.backward(anchored, *args, **kwargs)

    def in_place_of_update(closure: Callable[[], Any] | None = None, **_: Any) -> Any:
        result = None if closure is None else closure()
        gradients = {n: p.grad for n, p in state.parameters().items() if p.grad is not None}
        norms = scan.read(scan.norms(list(gradients.values())))
        outcome.gradient_norm = math.hypot(outcome.gradient_norm, *norms)
        for (name, gradient), norm in zip(gradients.items(), norms, strict=True):
            if tracer is not None and outcome.origin is None and not math.isfinite(norm):
                outcome.origin = tracer.blame(gradient) or Origin("gradient", name)
        return result

    with ExitStack() as stack:
        stack.enter_context(_without_side_effects(trainer, state, turn))
        stack.enter_context(_replaced(module, manual_backward=backward))
        for optimizer in _run.steppers(trainer):
            stack.enter_context(_replaced(optimizer, step=in_place_of_update))
        turn.randomness.restore()
        take_anchors()
        try:
            with nullcontext() if tracer is None else tracer.following():
                if tracer is not None:
                    tracer.start_here()
                loss = _run.call_training_step(
                    trainer, batches.own_containers(turn.batch), turn.index
                )
                if module.automatic_optimization and loss is not None:
                    with torch.autocast(module.device.type, enabled=False):
                        backward(loss)
            in_place_of_update()
        except Exception as error:  # a diagnosis must not be what ends the run
            outcome.error = f"{type(error).__name__}: {error}"
    return outcome


def _tracer(state: TrainingState, turn: Turn) -> Tracer:
    tracer = Tracer(state.module)
    inputs = {
        "batch": dict(batches.fields(turn.batch)),
        "parameter": state.parameters(),
        "buffer": state.buffers(),
    }
    for kind, tensors in inputs.items():
        for name, tensor in tensors.items():
            if scan.is_float(tensor) and not scan.is_finite(tensor):
                values = scan.local(tensor)
                masked = kind != "batch" and not tensor.requires_grad and not values.isnan().any()
                tracer.mark(tensor, Origin(kind, name, f"holds {describe_values(values)}"), masked)
    return tracer


@contextmanager
def _replaced(target: object, **methods: Any) -> Iterator[None]:
    own = vars(target)
    before = {name: own[name] for name in methods if name in own}
    own.update(methods)
    try:
        yield
    finally:
        for name in methods:
            own.pop(name, None)
        own.update(before)


@contextmanager
def _without_side_effects(trainer: Trainer, state: TrainingState, turn: Turn) -> Iterator[None]:
    def nothing(*_: Any, **__: Any) -> None:
        pass

    module, params = trainer.lightning_module, list(state.parameters().values())
    buffers = BufferBackup(module)
    buffers.take()
    gradients = [(param, param.data, param.grad, param.requires_grad) for param in params]
    with ExitStack() as stack:
        stack.callback(Randomness(module.device, own_generators(module)).restore)
        stack.callback(_restore_parameters, gradients)
        stack.callback(buffers.restore)
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(_attributes_restored(module))
        stack.enter_context(_replaced(module, log=nothing, log_dict=nothing, print=nothing))
        for config in trainer.lr_scheduler_configs:
            stack.enter_context(_replaced(config.scheduler, step=nothing))
        stack.enter_context(patch.object(trainer, "should_stop", trainer.should_stop))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.enable_grad())
        _run.untoggle_optimizers(module)
        for param in params:
            param.grad = None
        torch.clear_autocast_cache()
        attributes = [value for part in module.modules() for value in vars(part).values()]
        attributes += [tensor for _, tensor in batches.fields(turn.batch)]
        writes = _UndoableWrites([*params, *(a for a in attributes if isinstance(a, Tensor))])
        stack.callback(writes.undo)
        with writes:
            yield


def _restore_parameters(saved: list[tuple[Tensor, Tensor, Tensor | None, bool]]) -> None:
    for param, data, gradient, trained in saved:
        # As a moving average does. FSDP moves the memory of its own parameters.
        if storage_key(param) != storage_key(data) and not hasattr(param, "_fsdp_flattened"):
            param.data = data
        param.requires_grad_(trained)
        param.grad = gradient


@contextmanager
def _attributes_restored(module: nn.Module) -> Iterator[None]:
    """Puts back each submodule's attributes, and the contents of those that are containers."""
    owners = [vars(part) for part in module.modules()]
    values = (value for owner in owners for value in owner.values())
    containers = [*owners, *(v for v in values if isinstance(v, list | dict | set | deque))]
    saved = [_contents(container) for container in containers]
    try:
        yield
    finally:
        for container, before in zip(containers, saved, strict=True):
            if list(map(id, _contents(container))) != list(map(id, before)):
                _refill(container, before)


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [item for pair in dict.items(container) for item in pair]
    return list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


class _UndoableWrites(TorchDispatchMode):
    """Copies a watched tensor just before a step writes to it, as for a metric or an average."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._watched = tensors  # so that their memory keeps its owner
        self._keys = {storage_key(tensor) for tensor in tensors} - {0}
        self._before: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for tensor in written_by(func, args, kwargs):
            if storage_key(tensor) in self._keys:
                self._before.append((scan.local(tensor), scan.local(tensor).clone()))
        return func(*args, **kwargs)

    def undo(self) -> None:
        for tensor, values in reversed(self._before):
            if storage_key(tensor):
                tensor.data.copy_(values)
