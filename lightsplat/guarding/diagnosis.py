"""Turns a symptom into an incident that names its origin."""

import math
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightsplat.guarding.context import Context
from lightsplat.guarding.reading import Turn
from lightsplat.guarding.recovery import Findings
from lightsplat.guarding.rehearsal import Outcome, rehearse
from lightsplat.guarding.symptoms import GRADIENT_KINDS, Symptom
from lightsplat.health import batches, scan
from lightsplat.health.faults import describe_values
from lightsplat.health.incidents import Incident, Origin
from lightsplat.health.state import module_names
from lightsplat.health.tracing import ANOTHER_RANK, users_line

# A traced step is slow. After so many have found nothing new, they get ever rarer.
_FREE_REPEATS = 10


class Diagnoser:
    def __init__(self, run: Context) -> None:
        self._run = run
        self._repeats: Counter[str] = Counter()
        self._known: set[Origin] = set()

    def incident(self, symptom: Symptom, origin: Origin, turn: Turn | None = None) -> Incident:
        image = None if turn is None else batches.image_name(turn.batch)
        image = self._run.ranks.collect(image)[symptom.rank or 0]
        step = self._run.step
        return Incident(step, symptom.kind, symptom.what, origin, rank=symptom.rank, image=image)

    def batch_explains(self, findings: Findings, window: Sequence[Turn]) -> bool:
        """A forward pass can write a bad batch's values into a frozen moving average."""
        if any(fault.trained or fault.kind != "parameter" for _, fault in findings):
            return False
        return self._run.ranks.any(any(_bad_field(turn.batch) for turn in window))

    def of_state(self, findings: Findings, symptom: Symptom | None = None) -> Incident:
        """A bad moment spoils its parameter, and never the reverse, so it is named first."""
        run = self._run
        rank, fault = min(findings, key=lambda found: found[1].kind != "optimizer_state")
        name = fault.name if fault.key is None else f"the optimiser's {fault.key} for {fault.name}"
        ranks = {rank for rank, other in findings if other == fault}
        symptom = symptom or Symptom("bad_state", "the model holds bad values")
        symptom = symptom._replace(rank=rank if len(ranks) < run.ranks.size else None)
        incident = self.incident(symptom, Origin(fault.kind, name, f"holds {fault.problem}"))
        if run.splats is not None:
            marked = run.splats.bad_rows()
            for _, _, moment in run.state.moments(run.splats.named().get(fault.name, marked)):
                if moment.shape[:1] == marked.shape:
                    marked = marked | ~moment.isfinite().unsqueeze(-1).flatten(1).all(1)
            self.name_rows(incident, marked, "its optimiser state is not finite")
        return incident

    def name_rows(self, incident: Incident, marked: Tensor | None, otherwise: str) -> None:
        watch = self._run.splats
        own = {} if watch is None or marked is None else watch.describe(marked, otherwise)
        described = self._run.ranks.collect(own)
        first = next(filter(None, described), own)
        incident.gaussians = described[incident.rank or 0] or first

    def of_step(
        self, symptom: Symptom, window: Sequence[Turn], worst: Tensor | None
    ) -> tuple[Incident, Turn]:
        """Run the window's batches again until one shows the fault. Returns that one too.

        Args:
            worst: The parameter with the worst gradient.
        """
        run, repeats = self._run, self._repeats[symptom.kind]
        names = {param: name for name, param in run.state.parameters().items()}
        fallback = Origin("unknown")
        if symptom.kind in GRADIENT_KINDS and worst is not None:
            kind = "outlier" if symptom.kind == "gradient_spike" else "gradient"
            fallback = Origin(kind, f"the gradient of {names[worst]}")
        elif symptom.kind == "loss_spike":
            fallback = Origin("outlier", "the loss")

        reproduced, origin, culprit = None, fallback, window[-1]
        run_again = repeats < _FREE_REPEATS or math.log2(repeats).is_integer()
        for turn in window:
            found = run.ranks.collect(self._look(symptom, turn, fallback, run_again))
            verdicts = [again for again, _ in found if again is not None]
            reproduced = any(verdicts) if verdicts else None
            origins = [(r, o) for r, (_, o) in enumerate(found) if o and o != ANOTHER_RANK]
            if origins:
                rank, origin = next((o for o in origins if o[0] == symptom.rank), origins[0])
                if len(origins) < run.ranks.size:
                    symptom = symptom._replace(rank=rank)
                culprit = turn
                break

        if origin.kind == "empty":
            symptom = symptom._replace(kind="empty_batch", what="empty batch")
        place = replace(origin, detail="")
        if not run_again or place in self._known:
            self._repeats[symptom.kind] += 1
        self._known.add(place)
        incident = self.incident(symptom, origin, culprit)
        incident.reproduced = reproduced
        return incident, culprit

    def _look(
        self, symptom: Symptom, turn: Turn, fallback: Origin, run_again: bool
    ) -> tuple[bool | None, Origin | None]:
        """Whether the fault shows again in this batch on this rank, and where it begins."""
        if symptom.kind == "empty_batch":
            return None, Origin("empty", turn.empty_field, "is empty") if turn.empty_field else None
        if symptom.kind == "blind_view":
            return None, _bad_field(turn.batch) or Origin("view", "the camera", "has none in view")
        if not run_again:
            return None, _bad_field(turn.batch)
        spike = symptom.kind.endswith("spike")
        outcome = rehearse(self._run.trainer, self._run.state, turn, trace=not spike)
        if outcome.error is not None and not outcome.faulty:
            return None, _bad_field(turn.batch)
        if spike and _spiked(outcome, symptom):
            return True, replace(fallback, detail=_largest_field(turn.batch))
        return outcome.faulty, outcome.origin

    def of_exception(self, error: BaseException, turn: Turn) -> Incident:
        """From the traceback alone: the device may be lost, and the other ranks are elsewhere."""
        run, names = self._run, module_names(self._run.module)
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        owners = (frame.f_locals.get("self") for frame, _ in frames)
        module = next((names[o] for o in owners if isinstance(o, nn.Module) and names.get(o)), None)
        file, line = users_line(frames)
        message = (str(error).splitlines() or [""])[0].rstrip(".")
        origin = Origin("exception", type(error).__name__, "was raised", module, None, file, line)
        what = f"{type(error).__name__}: {message}"
        if turn.empty_field is not None:
            origin = replace(origin, kind="empty", name=turn.empty_field, detail="is empty")
            what = f"empty batch, and then {what}"
        incident = Incident(run.step, "exception", what, origin)
        incident.rank = run.ranks.rank if run.ranks.size > 1 else None
        try:
            incident.image = batches.image_name(turn.batch)
        except RuntimeError:  # its name is a tensor on the lost device
            incident.image = None
        return incident


def _spiked(outcome: Outcome, symptom: Symptom) -> bool:
    return (outcome.loss if symptom.kind == "loss_spike" else outcome.gradient_norm) > symptom.limit


def _bad_field(batch: Any) -> Origin | None:
    for name, tensor in batches.fields(batch):
        if scan.is_float(tensor) and not scan.is_finite(tensor):
            return Origin("batch", name, f"holds {describe_values(scan.local(tensor))}")
    return None


def _largest_field(batch: Any) -> str:
    sizes = {
        name: float(torch.linalg.vector_norm(scan.local(tensor), math.inf))
        for name, tensor in batches.fields(batch)
        if scan.is_float(tensor) and scan.local(tensor).numel()
    }
    if not sizes:
        return ""
    name = max(sizes, key=sizes.__getitem__)
    return f"(the batch's largest value is {sizes[name]:.3g}, in {name})"
