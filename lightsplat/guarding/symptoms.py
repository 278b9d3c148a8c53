"""From a reading to what, if anything, is wrong with the step."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from lightsplat.guarding.context import Context
from lightsplat.guarding.reading import Reading

GRADIENT_KINDS = ("nonfinite_gradient", "gradient_spike")

# So many spikes in a row are not outliers: the task has changed.
_NEW_NORMAL = 10
_COLLAPSE = 0.1
_ROUGH_START = 20  # steps in which a network's loss often rises before it falls


class Symptom(NamedTuple):
    kind: str
    what: str
    rank: int | None = None
    limit: float = math.inf  # what the loss or the gradients' norm should have stayed under
    lasting: bool = False  # clamping has not ended it, and would only hide a ruined model


def first_rank(flags: list[bool]) -> int | None:
    return flags.index(True) if len(flags) > 1 and any(flags) else None


class Examiner:
    """Compares each reading with the trends, and adds the ordinary ones to them."""

    def __init__(self, run: Context) -> None:
        self._run = run
        self._spikes: Counter[tuple[int, str]] = Counter()  # in a row, by optimiser
        self._peak_rates = run.memory.peak_rates
        self._peak_count = 0

    def scaler_overflowed(self, reading: Reading) -> bool:
        """A scaler probes for overflow by design, and skips those steps itself."""
        finite_loss = reading.loss is None or math.isfinite(reading.loss)
        return reading.scale > 1 and finite_loss and not math.isfinite(reading.norm)

    def symptom(self, reading: Reading, which: int) -> Symptom | None:
        policy, memory, loss = self._run.policy, self._run.memory, reading.loss
        if policy.detection is not None:
            if any(reading.empty):
                return Symptom("empty_batch", "empty batch", first_rank(reading.empty))
            if any(reading.graphless):
                return Symptom("no_graph", "the loss has no graph", first_rank(reading.graphless))
            if loss is not None and not math.isfinite(loss):
                rank = first_rank([not math.isfinite(own) for own in reading.losses])
                return Symptom("nonfinite_loss", f"the loss is {loss}", rank)
            if reading.all_blind:
                return blind_view(reading)
            factor, losses = policy.detection.loss_spike_factor, memory.losses[which]
            spike = loss is not None and factor is not None and loss > losses.spike(factor)
            if self._is_outlier(spike, which, "loss"):
                what = f"the loss jumped to {loss:.3g} from about {losses.level:.3g}"
                rank = first_rank([own == max(reading.losses) for own in reading.losses])
                return Symptom("loss_spike", what, rank, losses.spike(factor or 1))

        trend, factor = memory.gradients[which], policy.gradient_spike_factor
        trend.fit_to(len(reading.norms))
        limit = trend.CEILING if factor is None else trend.limit(factor)
        if not math.isfinite(reading.norm):
            if self.scaler_overflowed(reading):
                return None
            return Symptom("nonfinite_gradient", "a gradient is not finite", limit=limit)
        guarded = policy.detection is not None or policy.clamping is not None
        absurd = reading.norm > trend.CEILING
        if self._is_outlier(reading.norm > limit, which, "gradient", absurd) and guarded:
            peak = np.linalg.norm(trend.peaks)
            what = f"the gradients' norm jumped to {reading.norm:.3g}"
            what += f" from at most {peak:.3g}" if peak else ""
            return Symptom(
                "gradient_spike", what, limit=limit, lasting=self._lasts(which, "gradient")
            )
        return None

    def _lasts(self, which: int, quantity: str) -> bool:
        return self._spikes[which, quantity] > _NEW_NORMAL

    def _is_outlier(self, spike: bool, which: int, quantity: str, absurd: bool = False) -> bool:
        """An absurd value never becomes the new normal."""
        self._spikes[which, quantity] = self._spikes[which, quantity] + 1 if spike else 0
        if absurd or not self._lasts(which, quantity):
            return spike
        self._run.memory.gradients[which].forget()
        self._run.memory.losses[which].forget()
        self._run.memory.log.counts["new_normal"] += 1
        return False

    def loss_is_high(self, reading: Reading, which: int) -> bool:
        """Whether the model may have been ruined, though every number is finite."""
        run, trend = self._run, self._run.memory.losses[which]
        if reading.loss is None or not reading.loss > trend.high():
            return False
        if run.splats is None and run.step < _ROUGH_START:
            return False
        if run.splats is not None and run.splats.opacities_were_reset():
            trend.forget()
            return False
        return True

    def learn(self, reading: Reading, which: int) -> None:
        if reading.loss is not None and math.isfinite(reading.loss):
            self._run.memory.losses[which].add(reading.loss)
        if math.isfinite(reading.norm):
            self._run.memory.gradients[which].add(reading.norms)

    def collapse(self, reading: Reading) -> Symptom | None:
        peak = self._peak_count = max(self._peak_count, reading.gaussians)
        if reading.gaussians >= _COLLAPSE * peak:
            return None
        self._peak_count = reading.gaussians
        what = f"only {reading.gaussians:,} of {peak:,} Gaussians are left"
        return Symptom("population_collapse", what)

    def rate_jump(self, rates: dict[tuple[int, int], float]) -> str | None:
        """Says which learning rate is far over any that the model has survived."""
        for (which, index), rate in rates.items():
            peak = self._peak_rates.get((which, index), 0)
            if not peak or rate <= 10 * peak:
                continue
            group = self._run.trainer.optimizers[which].param_groups[index]
            # A schedule's warm-up is no leap: its groups say what it rises to.
            planned = (group.get(key) for key in ("initial_lr", "max_lr"))
            peak = max([peak, *(x for x in planned if isinstance(x, float))])
            if not rate <= 10 * peak:
                return f"of group {group.get('name', index)!r} rose from {peak:.3g} to {rate:.3g}"
        return None

    def accept_rates(self, rates: dict[tuple[int, int], float]) -> None:
        for key, rate in rates.items():
            self._peak_rates[key] = max(self._peak_rates.get(key, 0), rate)


def learning_rates(run: Context) -> dict[tuple[int, int], float]:
    """By optimiser and group. One that is kept on a GPU is left out, as reading it would wait."""
    return {
        (which, index): float(rate)
        for which, optimizer in enumerate(run.trainer.optimizers)
        for index, group in enumerate(optimizer.param_groups)
        if (rate := group.get("lr")) is not None and getattr(rate, "is_cpu", True)
    }


def blind_view(reading: Reading) -> Symptom:
    return Symptom("blind_view", "the view sees no Gaussian", first_rank(reading.blind))
