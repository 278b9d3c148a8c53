"""The one look that the guards take at each step: one scan, one transfer, one collective."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from lightsplat.guarding.context import Context
from lightsplat.guarding.splats import Sight
from lightsplat.health import scan
from lightsplat.health.randomness import Randomness


@dataclass
class Turn:
    """One batch, with all that it takes to run it again."""

    batch: Any
    index: int
    randomness: Randomness
    empty_field: str | None


@dataclass
class Evidence:
    """What has been seen since the last reading."""

    losses: list[Tensor] = field(default_factory=list)  # as the backward pass got them
    sights: list[Sight] = field(default_factory=list)
    empty: bool = False
    graphless: bool = False


class Reading:
    """The same on every rank. Attributes that are arrays of [ranks] say where a sign showed."""

    def __init__(
        self,
        run: Context,
        evidence: Evidence,
        params: Sequence[Tensor],
        *,
        still_scaled: bool,
        state_norm: Tensor | float,
        counts: dict[str, Tensor],
    ) -> None:
        scaler, sights = run.scaler, evidence.sights
        signs: dict[str, Any] = {
            "loss": sum(evidence.losses[1:], evidence.losses[0]) if evidence.losses else 0.0,
            "losses": len(evidence.losses),
            "empty": evidence.empty,
            "graphless": evidence.graphless,
            "renders": len(sights),
            "blind": sum(sight.drawn == 0 for sight in sights),
            "culled": sum(sight.culled for sight in sights),
            "gaussians": 0 if run.splats is None else run.splats.count,
            "scale": 1.0 if scaler is None or scaler._scale is None else scaler._scale.reshape(()),
            "state": state_norm,
        }
        norms = iter(scan.norms([param.grad for param in params if param.grad is not None]))
        gradients = [0.0 if param.grad is None else next(norms) for param in params]
        numbers = scan.read([*signs.values(), *gradients, *counts.values()])
        shared = len(signs) + len(params)
        table = run.ranks.table(numbers[:shared])
        by_rank = dict(zip(signs, table.T, strict=False))

        self.counts = {name: round(n) for name, n in zip(counts, numbers[shared:], strict=True)}
        self.empty, self.graphless = by_rank["empty"] > 0, by_rank["graphless"] > 0
        self.blind, self.culled = by_rank["blind"] > 0, by_rank["culled"] > 0
        self.all_blind = bool(0 < by_rank["renders"].sum() == by_rank["blind"].sum())
        self.bad_state = ~np.isfinite(by_rank["state"])
        self.scale = float(by_rank["scale"].max())
        self.gradient_scale = self.scale if still_scaled else 1.0
        self.gaussians = 0
        if run.splats is not None:
            self.gaussians = int(by_rank["gaussians"].sum() / run.copies(run.splats.table["means"]))
        culled = by_rank["culled"] / by_rank["renders"].clip(1)
        self.much_culled = bool((culled > by_rank["gaussians"] / 10).any())

        with np.errstate(all="ignore"):
            # Lightning has divided each loss by the number of batches in a full window.
            factor = run.trainer.accumulate_grad_batches / self.scale
            self.losses = by_rank["loss"] * factor / by_rank["losses"].clip(1)
            ranks_with_loss = np.count_nonzero(by_rank["losses"])
            self.loss = float(self.losses.sum() / ranks_with_loss) if ranks_with_loss else None
            copies = np.array([run.copies(param) for param in params])
            squares = (table[:, len(signs) :] / self.gradient_scale) ** 2
            self.norms = np.sqrt(squares.sum(0) / copies)  # [T], one for each of `params`
            self.norm = math.sqrt(np.square(self.norms).sum())
