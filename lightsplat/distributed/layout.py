"""Where a Trainer's tensors are, and how to change the rows of its Gaussians wherever that is."""

import math
from collections.abc import MutableMapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
)
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightsplat.distributed.ranks import Ranks
from lightsplat.distributed.shards import Shards
from lightsplat.distributed.strategy import ShardedSplatStrategy
from lightsplat.gaussians import rows

Statistics = MutableMapping[str, Tensor]


def is_fsdp(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy)


def can_edit_rows(trainer: Trainer) -> bool:
    strategy = trainer.strategy
    if isinstance(strategy, DeepSpeedStrategy) or is_fsdp(trainer):
        return False
    return trainer.world_size == 1 or isinstance(strategy, DDPStrategy)


def shards_of(trainer: Trainer | None) -> Shards | None:
    """None unless the Gaussians are cut up just now."""
    strategy = None if trainer is None else trainer.strategy
    return strategy.shards if isinstance(strategy, ShardedSplatStrategy) else None


class Layout:
    """Every rank must call the methods that edit or gather, and the constructor."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self.ranks = trainer, Ranks(trainer.world_size)
        self._strategy: Any = trainer.strategy

    @property
    def shards(self) -> Shards | None:
        return shards_of(self._trainer)

    @property
    def is_replicated(self) -> bool:
        """Whether each rank holds the whole model."""
        return self.shards is None and not is_fsdp(self._trainer)

    def copies(self, tensor: Tensor) -> int:
        """How many ranks hold the same values of this parameter or buffer."""
        size = self.ranks.size
        if size == 1:
            return 1
        if self.shards is not None:
            return 1 if any(tensor is own for own in self._strategy._table.values()) else size
        if (mesh := getattr(tensor, "device_mesh", None)) is not None:
            cuts = zip(mesh.shape, tensor.placements, strict=True)  # type: ignore[attr-defined]
            return size // math.prod(n for n, placement in cuts if not placement.is_replicate())
        if getattr(tensor, "_fsdp_flattened", False):
            model = self._strategy.model
            return size if model.sharding_strategy.name == "NO_SHARD" else size // model.world_size
        return size

    def count(self, splats: rows.Table) -> int:
        """Of all the Gaussians, on whichever rank."""
        return len(splats["means"]) if self.shards is None else self.shards.total

    def whole(self, part: Tensor) -> Tensor:
        """A per-Gaussian tensor over all the Gaussians."""
        return part if self.shards is None else self.shards.gather(part)

    def edit(self, edit: rows.RowEdit, splats: rows.Table, statistics: Statistics | None) -> None:
        """Apply an edit of the whole table, the same on every rank. Shards come out even."""
        if self.shards is None:
            self.edit_own_rows(edit, splats, statistics)
            return
        shards, part, fetch = self.shards.split(edit)
        rows.apply_edit(part, splats, self._trainer.optimizers, statistics, fetch=fetch)
        self._strategy.shards = shards

    def edit_own_rows(
        self, edit: rows.RowEdit, splats: rows.Table, statistics: Statistics | None
    ) -> None:
        """Apply an edit of the rows that this rank holds."""
        rows.apply_edit(edit, splats, self._trainer.optimizers, statistics)
        if self.shards is not None:
            self._strategy.shards = Shards(self.ranks, self.ranks.collect(len(edit.source)))
        elif isinstance(self._strategy.model, DistributedDataParallel):
            self._wrap_again()

    def _wrap_again(self) -> None:
        """DDP would go on reducing the gradients of the tensors that were replaced."""
        strategy = self._strategy
        strategy.model._remove_autograd_hooks()
        strategy.model = strategy.lightning_module
        device = strategy.root_device
        wait = torch.get_device_module(device).synchronize  # Lightning builds it on a side stream
        wait(device)
        strategy.configure_ddp()
        wait(device)


class WholeGeometry(dict[str, Tensor]):
    """What a densification rule reads of a sharded table: the geometry of all the Gaussians.

    Any other tensor is gathered when a rule asks for it, which it does on every rank.
    """

    def __init__(self, splats: rows.Table, shards: Shards, broken: Tensor) -> None:
        super().__init__({name: shards.gather(splats[name]) for name in rows.GEOMETRY})
        # The rule does not look at the colours, so this tells it which are beyond use.
        self["opacities"].masked_fill_(shards.gather(broken), math.nan)
        self._splats, self._shards = splats, shards

    def __missing__(self, name: str) -> Tensor:
        return self._shards.gather(self._splats[name])
