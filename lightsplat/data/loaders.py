"""Views as batches.

A batch is a dict: `image` [B, H, W, 3] in [0, 1], `viewmat` [B, 4, 4] in the training frame,
`K` [B, 3, 3], and `name`, a list of B strings.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch

from lightsplat._run import images_per_step, run_seed, steps_done, steps_per_epoch
from lightsplat._seeds import generator_for, global_seed
from lightsplat.data.scene import View

if TYPE_CHECKING:
    from lightsplat.data.datamodule import SceneDataModule

Batch = dict[str, Any]


def shrink_batch(batch: Batch, factor: int) -> Batch:
    """The batch at 1 / `factor` of its size. Rows and columns left over are cut off."""
    if factor == 1:
        return batch
    image = torch.nn.functional.avg_pool2d(batch["image"].permute(0, 3, 1, 2), factor)
    zoom = batch["K"].new_tensor([[1 / factor], [1 / factor], [1]])
    return batch | {"image": image.permute(0, 2, 3, 1).contiguous(), "K": batch["K"] * zoom}


class ViewLoader:
    """Each view once, in order, one to a batch. While a Trainer runs, the ranks share them out.

    Ranks must take the same number of batches, so one with too few gets a repeat that is marked
    with `padding`.
    """

    def __init__(self, data: "SceneDataModule", views: list[View], shared: bool = True) -> None:
        self.data, self._shared = data, shared
        self.views = views

    def _rank_and_size(self) -> tuple[int, int]:
        trainer = self.data.trainer
        if trainer is None or trainer.state.status != "running" or not self._shared:
            return 0, 1
        return trainer.global_rank, trainer.world_size

    def __len__(self) -> int:
        return -(-len(self.views) // self._rank_and_size()[1])

    def __iter__(self) -> Iterator[Batch]:
        rank, size = self._rank_and_size()
        for index in range(rank, len(self) * size, size):
            if index < len(self.views):
                yield self._batch([self.views[index]])
            else:
                yield self._batch(self.views[-1:]) | {"padding": True}

    def _batch(self, views: list[View]) -> Batch:
        viewmats = torch.stack([view.viewmat for view in views])
        return {
            "image": torch.stack([view.image for view in views]).float().div_(255),
            "viewmat": self.data.frame.viewmat_to_training(viewmats).float(),
            "K": torch.stack([view.K for view in views]).float(),
            "name": [view.name for view in views],
        }


class TrainingLoader(ViewLoader):
    """Shuffled passes through the views, in an order that depends only on the seed and the step.

    A step gets the same images whether they come from ranks, `batch_size` or accumulation.
    """

    @property
    def batch_size(self) -> int:
        return self.data.batch_size

    def __len__(self) -> int:
        trainer = self.data.trainer
        if trainer is None:
            return -(-len(self.views) // self.batch_size)
        steps = steps_per_epoch(trainer, len(self.views), self.batch_size)
        return steps * trainer.accumulate_grad_batches

    def __iter__(self) -> Iterator[Batch]:
        trainer, (rank, size), count = self.data.trainer, self._rank_and_size(), self.batch_size
        first = 0 if trainer is None else steps_done(trainer) * images_per_step(trainer, count)
        seed = global_seed() if trainer is None else run_seed(trainer)

        @lru_cache(maxsize=1)
        def order(lap: int) -> list[int]:
            generator = generator_for(seed, "views", lap)
            return torch.randperm(len(self.views), generator=generator).tolist()

        for index in range(len(self)):
            start = first + (index * size + rank) * count
            places = (divmod(position, len(self.views)) for position in range(start, start + count))
            yield self._batch([self.views[order(lap)[place]] for lap, place in places])

    # These tell Lightning that the loader resumes. The step is all the state that it needs.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
