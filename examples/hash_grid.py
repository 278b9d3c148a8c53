"""An ordinary Lightning project: a hash grid and an MLP learn a picture.

It has two faults that such projects meet. Its occupancy test sometimes leaves no sample in a batch,
and its pruning sets a row of a weight-normalised layer to zero.

    python examples/hash_grid.py --plain    # ends in NaN
    python examples/hash_grid.py            # finishes, and reports both
"""

import argparse

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from lightsplat.callbacks import AnomalyDetector, GradientClamp, NaNRepair


class HashGrid(nn.Module):
    def __init__(self, levels: int = 6, size: int = 4096) -> None:
        super().__init__()
        self.tables = nn.Parameter(torch.randn(levels, size, 2) * 1e-2)

    def forward(self, points: Tensor) -> Tensor:  # [N, 2] in [0, 1] to [N, 2 * levels]
        corners = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]], device=points.device)
        features = []
        for level, table in enumerate(self.tables):
            position = points[:, None] * 2 ** (level + 2)
            cells = position.floor().long() + corners
            weights = (1 - (position - cells).abs()).prod(-1, keepdim=True)
            slots = (cells[..., 0] ^ cells[..., 1] * 2654435761) % len(table)
            features.append((weights * table[slots]).sum(1))
        return torch.cat(features, -1)


class Picture(L.LightningModule):
    def __init__(self, prune_at: int | None = 120) -> None:
        super().__init__()
        self.prune_at = prune_at
        self.grid = HashGrid()
        self.mlp = nn.Sequential(weight_norm(nn.Linear(12, 32)), nn.ReLU(), nn.Linear(32, 3))

    def forward(self, points: Tensor) -> Tensor:
        return self.mlp(self.grid(points))

    def training_step(self, points: Tensor) -> Tensor:
        occupied = points[(points - 0.5).norm(dim=-1) < 0.5]
        return (self(occupied) - colors(occupied)).square().mean()

    def on_train_batch_start(self, *_: object) -> None:
        if self.global_step == self.prune_at:
            self.mlp[0].parametrizations.weight.original1.data[7] = 0

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-2)


def colors(points: Tensor) -> Tensor:
    x, y = points.unbind(-1)
    return torch.stack([(20 * x).sin(), (14 * y).cos(), (30 * x * y).sin()], -1) / 2 + 0.5


def batches(count: int = 300, unoccupied: int | None = 60) -> torch.utils.data.DataLoader:
    points = [torch.rand(512, 2) * (0.1 if i == unoccupied else 1) for i in range(count)]
    return torch.utils.data.DataLoader(points, batch_size=None)


def psnr(model: Picture) -> float:
    points = 0.2 + 0.6 * torch.rand(4096, 2)
    return float(-10 * (model(points).detach() - colors(points)).square().mean().log10())


def main() -> None:
    parser = argparse.ArgumentParser(description="A hash grid and an MLP, with two faults.")
    parser.add_argument("--plain", action="store_true", help="train without the guards")
    guards = [] if parser.parse_args().plain else [AnomalyDetector(), GradientClamp(), NaNRepair()]
    L.seed_everything(0)
    model = Picture()
    trainer = L.Trainer(
        max_epochs=1,
        callbacks=guards,
        devices=1,
        default_root_dir="runs/hash_grid",
        enable_progress_bar=False,
    )
    trainer.fit(model, batches())
    print(f"PSNR {psnr(model):.1f} dB")


if __name__ == "__main__":
    main()
