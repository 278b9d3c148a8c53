"""Views as batches of one.

A batch is a dict: `image` [1, H, W, 3] in [0, 1], `viewmat` [1, 4, 4] in the training frame,
`K` [1, 3, 3], and `name`, a list of one string.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from lightsplat._run import run_seed, steps_done, steps_per_epoch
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
    """Each view once, in order."""

    def __init__(self, data: "SceneDataModule", views: list[View]) -> None:
        self.data = data
        self.views = views

    def __len__(self) -> int:
        return len(self.views)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._batch, self.views)

    def _batch(self, view: View) -> Batch:
        return {
            "image": view.image[None].float().div_(255),
            "viewmat": self.data.frame.viewmat_to_training(view.viewmat)[None].float(),
            "K": view.K[None].float(),
            "name": [view.name],
        }


class TrainingLoader(ViewLoader):
    """Shuffled passes through the views, in an order that depends only on the seed and the step."""

    def __len__(self) -> int:
        trainer = self.data.trainer
        if trainer is None:
            return len(self.views)
        return steps_per_epoch(trainer, len(self.views)) * trainer.accumulate_grad_batches

    def __iter__(self) -> Iterator[Batch]:
        trainer = self.data.trainer
        first = 0 if trainer is None else steps_done(trainer) * trainer.accumulate_grad_batches
        seed = global_seed() if trainer is None else run_seed(trainer)
        order: list[int] = []
        for position in range(first, first + len(self)):
            lap, place = divmod(position, len(self.views))
            if place == 0 or not order:
                generator = generator_for(seed, "views", lap)
                order = torch.randperm(len(self.views), generator=generator).tolist()
            yield self._batch(self.views[order[place]])

    # These tell Lightning that the loader resumes. The step is all the state that it needs.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
