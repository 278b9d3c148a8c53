"""Everything that a step changes, by name; and copies of it to go back to."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightsplat.health.scan import is_finite, is_float, local

# Unlike a small buffer, a large one is trusted to count its writes in `_version`.
_LARGE = 1 << 20


def _plain(name: str) -> str:
    """Without the levels that torch's wrappers add."""
    for wrapper in ("_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."):
        name = name.replace(wrapper, "")
    return name


def module_names(module: nn.Module) -> dict[nn.Module, str]:
    return {part: _plain(f"{name}.").rstrip(".") for name, part in module.named_modules()}


def _real(tensor: Tensor | None) -> bool:
    return tensor is not None and not nn.parameter.is_lazy(tensor) and not tensor.is_meta


class TrainingState:
    """A live view of a model and its optimisers.

    Args:
        loose: Gives names to trained tensors that the module may not have registered.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        loose: Callable[[], Mapping[str, Tensor]] = dict,
    ) -> None:
        self.module, self.optimizers, self._loose = module, optimizers, loose

    def parameters(self) -> dict[str, Tensor]:
        names: dict[Tensor, str] = {p: _plain(name) for name, p in self.module.named_parameters()}
        names.update({param: name for name, param in self._loose().items()})
        for which, optimizer in enumerate(self.optimizers):
            for index, param in enumerate(trained_by(optimizer)):
                names.setdefault(param, f"optimizers[{which}].params[{index}]")
        return {name: param for param, name in names.items() if _real(param)}

    def buffers(self) -> dict[str, Tensor]:
        return {_plain(name): b for name, b in self.module.named_buffers() if _real(b)}

    def moments(self, param: Tensor) -> Iterator[tuple[int, str, Tensor]]:
        """The optimiser, key and value of each tensor that is kept for a parameter."""
        for which, optimizer in enumerate(self.optimizers):
            for key, value in _tensors_in(optimizer.state.get(param, {})):
                yield which, key, value


def _tensors_in(state: Mapping[Any, Any]) -> Iterator[tuple[str, Tensor]]:
    """Some optimisers, such as Shampoo, keep lists of tensors."""
    for key, value in state.items():
        if isinstance(value, Tensor):
            yield str(key), value
        elif isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from _tensors_in({f"{key}[{index!r}]": item for index, item in items})


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def assign(target: Tensor, saved: Tensor) -> None:
    """Copy in place. It bypasses autograd's count of writes, so that live graphs stay usable."""
    values = getattr(target, "_local_tensor", target)
    if values.layout != torch.strided:
        values.detach().copy_(saved)
    # Nothing can write to an expanded tensor, so it cannot have changed.
    elif all(step or size < 2 for step, size in zip(values.stride(), values.shape, strict=True)):
        values.data.copy_(saved)


def _keep(tensor: Tensor, old: Tensor | None = None, on_host: bool = False) -> Tensor:
    """A copy of this process's part of `tensor`, in the memory of `old` if that fits."""
    values = getattr(tensor, "_local_tensor", tensor).detach()
    device = torch.device("cpu") if on_host else values.device
    if values.layout != torch.strided:
        return values.to(device, copy=True)
    if old is None or (old.shape, old.dtype, old.device) != (values.shape, values.dtype, device):
        old = torch.empty_like(values, device=device, pin_memory=on_host and values.is_cuda)
    return old.copy_(values, non_blocking=values.is_cuda)


def _fits(tensor: Tensor, saved: Tensor) -> bool:
    return getattr(tensor, "_local_tensor", tensor).shape == saved.shape


class Snapshot:
    """A copy of the parameters, buffers and optimiser state. Learning rates are not part of it."""

    def __init__(self, on_host: bool) -> None:
        self.on_host = on_host
        self.step: int | None = None  # None while it holds nothing whole
        self.values: dict[str, Tensor] = {}  # parameters and buffers
        self.states: dict[tuple[int, str], dict[str, Any]] = {}  # by optimiser and parameter
        self._devices: dict[tuple[int, str, str], torch.device] = {}

    def take(self, state: TrainingState, step: int) -> None:
        self.step = None
        params, values, states = state.parameters(), self.values, self.states
        self.values, self.states = {}, {}
        for name, tensor in (params | state.buffers()).items():
            self.values[name] = _keep(tensor, values.pop(name, None), self.on_host)
        for which, optimizer in enumerate(state.optimizers):
            for name, param in params.items():
                old, kept = states.pop((which, name), {}), {}
                for key, value in optimizer.state.get(param, {}).items():
                    if isinstance(value, Tensor):
                        kept[key] = _keep(value, old.get(key), self.on_host)
                        self._devices[which, name, key] = value.device
                    else:
                        kept[key] = copy.deepcopy(value)
                self.states[which, name] = kept
        self.step = step

    def fits(self, state: TrainingState, resizable: Sequence[str] = ()) -> bool:
        """Whether it holds every parameter, in its present shape unless that is `resizable`."""
        return self.step is not None and all(
            name in self.values and (name in resizable or _fits(param, self.values[name]))
            for name, param in state.parameters().items()
        )

    def restore(self, state: TrainingState) -> None:
        params = state.parameters()
        for name, tensor in (params | state.buffers()).items():
            if name in self.values and _fits(tensor, self.values[name]):
                assign(tensor, self.values[name])
        for which, optimizer in enumerate(state.optimizers):
            for name, param in params.items():
                live, restored = optimizer.state.pop(param, {}), {}
                for key, saved in self.states.get((which, name), {}).items():
                    if not isinstance(saved, Tensor):
                        restored[key] = copy.deepcopy(saved)
                    elif isinstance(live.get(key), Tensor) and _fits(live[key], saved):
                        assign(restored.setdefault(key, live[key]), saved)
                    else:
                        restored[key] = saved.to(self._devices[which, name, key], copy=True)
                if restored:
                    optimizer.state[param] = restored

    def last_good(self, like: Tensor, name: str, moment: tuple[int, str] | None) -> Tensor | None:
        """The saved counterpart of `local(like)`, if there is one of that shape."""
        if moment is None:
            saved = self.values.get(name)
        else:
            saved = dict(_tensors_in(self.states.get((moment[0], name), {}))).get(moment[1])
        if self.step is None or not isinstance(saved, Tensor):
            return None
        saved = local(saved.to(like.device))
        return saved if saved.shape == local(like).shape else None


def _copy_if_small(value: Any) -> Tensor | None:
    plain = is_float(value) and not value.requires_grad
    return value.clone() if plain and value.numel() <= _LARGE and not value.is_inference() else None


class BufferBackup:
    """The buffers as they were before a forward pass, which may write NaN into them; and likewise
    the plain tensors that the user's own modules carry from step to step."""

    def __init__(self, module: nn.Module) -> None:
        self._owners = [part for part in module.modules() if part._buffers]
        self._saved: dict[tuple[nn.Module, str], tuple[Tensor, int, Tensor]] = {}
        self._users = [p for p in module.modules() if not type(p).__module__.startswith("torch.")]
        self._attributes: list[tuple[nn.Module, str, Any, Tensor | None]] = []

    def take(self) -> None:
        self._attributes = [
            (owner, name, value, _copy_if_small(value) if type(value) is Tensor else None)
            for owner in self._users
            for name, value in vars(owner).items()
            if value is None or type(value) is tuple or issubclass(type(value), Tensor)
        ]
        previous, self._saved = self._saved, {}
        for owner in self._owners:
            for name, buffer in owner._buffers.items():
                if buffer is None or not _real(buffer) or buffer.is_inference():
                    continue
                same, version, kept = previous.get((owner, name), (None, None, None))
                unchanged = same is buffer and version == buffer._version
                if kept is None or not (unchanged and buffer.numel() > _LARGE):
                    kept = _keep(buffer, kept)
                self._saved[owner, name] = (buffer, buffer._version, kept)

    def restore(self, *, sound_attributes: bool = True) -> None:
        """Without `sound_attributes`, those that are finite, such as counters, move on."""
        for owner, name, value, contents in self._attributes:
            now: Any = vars(owner).get(name)
            tensors = [t for t in (now if type(now) is tuple else [now]) if is_float(t)]
            if tensors and (sound_attributes or not all(map(is_finite, tensors))):
                vars(owner)[name] = value
                if contents is not None and _fits(value, contents):
                    assign(value, contents)
        for (owner, name), (buffer, _, kept) in self._saved.items():
            owner._buffers[name] = buffer
            if not _fits(buffer, kept):
                buffer.data = kept.clone()
            else:
                assign(buffer, kept)
