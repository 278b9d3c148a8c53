"""The one place where rows are added, removed or overwritten.

Parameters, optimiser state and running statistics change here together, so that they cannot fall
out of step.
"""

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightsplat.errors import InputError

# An nn.ParameterDict or a dict of tensors, each with one row for each Gaussian.
Table = Any

GEOMETRY = {"means": (3,), "quats": (4,), "scales": (3,), "opacities": ()}


@dataclass(frozen=True)
class RowEdit:
    """A new table of M rows, described by the old one."""

    source: Tensor  # [M]: the old row that each new row copies
    fresh: Tensor  # [F]: the new rows that start with empty optimiser state and statistics
    values: Mapping[str, Tensor] = field(default_factory=dict)  # [F, ...]: for the fresh rows

    @classmethod
    def blank(cls, count: int, device: torch.device) -> "RowEdit":
        """A table of `count` rows that is about to be overwritten. The old one may be empty."""
        return cls(
            torch.zeros(count, dtype=torch.long, device=device), torch.arange(0, device=device)
        )


def count_rows(splats: Table) -> int:
    """The number of Gaussians, after checking that the table is one."""
    missing = [name for name in GEOMETRY if name not in splats]
    if missing:
        raise InputError(f"The splats lack {missing}. They need at least {list(GEOMETRY)}.")
    count = len(splats["means"])
    for name, tensor in splats.items():
        wanted = (count, *GEOMETRY.get(name, tensor.shape[1:]))
        if tensor.shape != wanted:
            remedy = "Keep tensors that are not per Gaussian outside the splats."
            raise InputError(
                f"splats[{name!r}] has shape {list(tensor.shape)}, but must be {list(wanted)}. "
                + ("Reshape it." if tensor.shape[:1] == (count,) else remedy)
            )
    return count


def drawn_or_trained(splats: Table) -> dict[str, Tensor]:
    """The tensors in which a bad value is a fault. Any other may hold an infinity on purpose."""
    return {
        name: tensor
        for name, tensor in splats.items()
        if tensor.requires_grad or name in (*GEOMETRY, "sh0", "shN")
    }


def _per_row_state(optimizer: Optimizer, param: Tensor) -> list[str]:
    """The keys of the optimiser's state that have a row for each Gaussian."""
    return [
        key
        for key, value in optimizer.state.get(param, {}).items()
        if isinstance(value, Tensor) and value.shape[:1] == param.shape[:1]
    ]


def _like(old: Tensor, values: Tensor) -> Tensor:
    if isinstance(old, nn.Parameter):
        return nn.Parameter(values, requires_grad=old.requires_grad)
    return values.requires_grad_(old.requires_grad)


@torch.no_grad()
def apply_edit(
    edit: RowEdit,
    splats: Table,
    optimizers: Iterable[Optimizer] = (),
    statistics: MutableMapping[str, Tensor] | None = None,
    *,
    fetch: Callable[[Tensor], Tensor] | None = None,
) -> None:
    """Replace each tensor of `splats`, also inside the optimisers that hold it.

    Everything is allocated before anything is replaced, so running out of memory changes nothing.

    Args:
        fetch: Gets the source rows of a tensor, where some are on other ranks.
    """

    def select(old: Tensor) -> Tensor:
        if fetch is not None:
            return fetch(old)
        if not len(old):
            return old.new_zeros(len(edit.source), *old.shape[1:])
        return old.index_select(0, edit.source)

    def carry(old: Tensor) -> Tensor:
        return select(old).index_fill_(0, edit.fresh, 0)

    params = {}
    for name, old in splats.items():
        values = select(old)
        if name in edit.values:
            values[edit.fresh] = edit.values[name].to(values.dtype)
        params[old] = _like(old, values)
    states = [
        (
            optimizer,
            old,
            {key: carry(optimizer.state[old][key]) for key in _per_row_state(optimizer, old)},
        )
        for optimizer in optimizers
        for old in params
    ]
    if statistics is not None:
        statistics.update({name: carry(old) for name, old in statistics.items()})

    for name, old in list(splats.items()):
        splats[name] = params[old]
    for optimizer, old, state in states:
        if old in optimizer.state:
            optimizer.state[params[old]] = optimizer.state.pop(old) | state
        for group in optimizer.param_groups:
            group["params"][:] = [params[old] if p is old else p for p in group["params"]]


@torch.no_grad()
def overwrite(
    splats: Table, name: str, rows: Tensor, values: Tensor, forget_in: Iterable[Optimizer] = ()
) -> None:
    """Set some rows [R] of one tensor in place, and clear their state in `forget_in`."""
    param = splats[name]
    param[rows] = values.to(param.dtype)
    for optimizer in forget_in:
        for key in _per_row_state(optimizer, param):
            optimizer.state[param][key][rows] = 0


def replace_tensors(splats: Table, change: Callable[[Tensor], Tensor]) -> None:
    """For cutting up or joining a table that no optimiser is training."""
    for name, old in list(splats.items()):
        splats[name] = _like(old, change(old))


def resize_for_loading(splats: Table, state_dict: Mapping[str, Any], prefix: str) -> None:
    """Give `splats` the rows and tensors that `state_dict` holds under `prefix`."""
    for key, saved in state_dict.items():
        if not key.startswith(prefix):
            continue
        name = key.removeprefix(prefix)
        if name not in splats:
            values = torch.empty_like(saved, device=splats["means"].device)
            splats[name] = nn.Parameter(values, requires_grad=saved.is_floating_point())
        elif len(splats[name]) != len(saved):
            # Only the count may differ: `load_state_dict` is left to refuse other shapes.
            old = splats[name]
            splats[name] = _like(old, old.new_zeros(len(saved), *old.shape[1:]))
