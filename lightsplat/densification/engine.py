"""Gathers the statistics, and applies a rule when the schedule says so. It knows no Lightning."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightsplat._native import release_freed_memory
from lightsplat.densification import memory
from lightsplat.densification.adaptive import AdaptiveRule
from lightsplat.densification.gradients import ScreenGradients
from lightsplat.densification.mcmc import MCMCRule
from lightsplat.densification.pruning import broken_rows
from lightsplat.densification.rule import Refinement, Rule, Situation
from lightsplat.densification.schedule import RefinementSchedule, shortness
from lightsplat.distributed import replicas
from lightsplat.distributed.topology import Topology, WholeGeometry
from lightsplat.errors import InputError, require_choice
from lightsplat.gaussians.faults import scene_size
from lightsplat.gaussians.order import WORTH_SORTING, in_morton_order
from lightsplat.gaussians.store import SplatStore
from lightsplat.gaussians.table import RowEdit, count_rows
from lightsplat.kernels import Kernels
from lightsplat.runs.versions import require_known_version, stamped
from lightsplat.utils.log import log, warn
from lightsplat.utils.optimizers import trained_by
from lightsplat.utils.seeds import generator_for
from lightsplat.utils.transfers import RunningCount

_STEPS_BETWEEN_CHECKSUMS = 100
_RULES: dict[str, type[Rule]] = {"adaptive": AdaptiveRule, "mcmc": MCMCRule}


@dataclass
class DensificationState:
    """What a checkpoint keeps. Its statistics are of all the Gaussians, except during training."""

    gradients: ScreenGradients
    counts: Counter[str]
    step: int = 0  # the last one acted on
    initial_count: int = 0
    measured_scale: float = 1.0
    # If memory has run out: `max_gaussians` as it was then, and the budget since.
    lowered: tuple[int, int] | None = None

    def state_dict(self) -> dict[str, Any]:
        plain = {"gradients": self.gradients.state_dict(), "counts": dict(self.counts)}
        return stamped(vars(self) | plain)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        require_known_version(state)
        self.gradients.load_state_dict(state["gradients"])
        self.counts = Counter(state["counts"])
        for name in ("step", "initial_count", "measured_scale"):
            setattr(self, name, state[name])
        self.lowered = state.get("lowered")


def rule_of(rule: str | Rule) -> Rule:
    if isinstance(rule, Rule):
        return rule
    require_choice("rule", rule, _RULES)
    return _RULES[rule]()


class DensificationEngine:
    """It lives from the start of training to its end. Every rank must make the same calls.

    With `sorts`, it keeps many Gaussians in Morton order.
    """

    def __init__(
        self,
        state: DensificationState,
        rule: Rule,
        schedule: RefinementSchedule,
        store: SplatStore,
        topology: Topology,
        kernels: Kernels,
        seed: int,
        max_gaussians: int,
        *,
        sorts: bool = False,
    ) -> None:
        self._sorts = sorts
        self._state, self._rule, self._schedule = state, rule, schedule
        self._store, self._topology, self._kernels = store, topology, kernels
        agreed = topology.ranks.collect((seed, max_gaussians))
        self._seed, self._cap = agreed[0][0], min(cap for _, cap in agreed)
        self._device = store.splats["means"].device
        self.has_replicas = topology.ranks.size > 1 and topology.shards is None
        self._ignored_gradients = RunningCount()
        self._last_render: weakref.ref[Tensor] | None = None

    def start(self, step: int) -> None:
        state, store, shards = self._state, self._store, self._topology.shards
        count_rows(store.standard())
        held = {param for optimizer in store.optimizers for param in trained_by(optimizer)}
        if held.isdisjoint(store.splats.values()):
            raise InputError(
                "The optimisers hold none of the splats, so new Gaussians would never be trained. "
                "Give those that train them; in Lightning, from `configure_optimizers`."
            )
        if not (count := len(store) if shards is None else shards.total):
            raise InputError(f"`{store.name}` is empty. Give it Gaussians to start from.")
        if step and state.initial_count and len(state.gradients.rows["sum"]) == count:
            own = Tensor.clone if shards is None else shards.own
            state.gradients = state.gradients.mapped(lambda values: own(values).to(self._device))
        else:
            state.gradients.reset(len(store), self._device)
            state.step, state.initial_count = step, count
            state.measured_scale = scene_size(self._topology.whole(store.splats["means"]))
        store.statistics = state.gradients.rows
        if not step or (state.lowered and self._cap > state.lowered[0]):  # it has more room now
            state.lowered = None

        if count > self._cap:
            warn(
                f"Keeping a random {self._cap:,} of the {count:,} Gaussians, to fit max_gaussians."
            )
            order = torch.randperm(count, generator=generator_for(self._seed, "cap", step))
            kept = order[: self._cap].sort().values.to(self._device)
            store.edit(RowEdit(source=kept, fresh=kept[:0]))
            state.counts["over_cap"] += count - self._cap
        if state.lowered and len(store) > state.lowered[1] and shards is None:
            log.warning(f"Keeping {state.lowered[1]:,} Gaussians, as memory ran out with more.")
            memory.drop_faintest(store, state.lowered[1], state.counts)

    def lower_budget(self, where: str, share: float = 1.0) -> int:
        """Memory has run out. Returns the new budget, which is a share of the present count."""
        state, shards = self._state, self._topology.shards
        count = len(self._store) if shards is None else shards.total
        before = state.lowered[1] if state.lowered else self._cap
        budget = min(max(int(count * share), 1), before)
        if budget < before or not state.lowered:
            log.warning(
                f"Memory ran out in {where}, at step {state.step:,} with {count:,} Gaussians. "
                f"The budget is lowered from {before:,} to {budget:,}."
            )
        state.lowered = (self._cap, budget)
        state.counts["out_of_memory"] += 1
        return budget

    def make_room(self, share: float) -> None:
        """For a step that is to be run again, by keeping only a share of the Gaussians."""
        self._state.gradients.settle(keep=False)
        release_freed_memory()
        if (budget := self.lower_budget("a render", share)) < len(self._store):
            memory.drop_faintest(self._store, budget, self._state.counts)

    def sort_if_refining(self, total_steps: int) -> None:
        """Before the first step. A run with no refinements leaves each Gaussian in its row."""
        shards = self._topology.shards
        count = len(self._store) if shards is None else shards.total
        if self._sorts and count >= WORTH_SORTING and self._schedule.refinements(total_steps):
            rows = torch.arange(count, device=self._device)
            self._edit(RowEdit(source=rows, fresh=rows[:0]))

    def whole_statistics(self) -> ScreenGradients:
        shards, gradients = self._topology.shards, self._state.gradients
        return gradients if shards is None else gradients.mapped(shards.gather_on_host)

    def settle_counts(self) -> None:
        self._state.counts += Counter(ignored_gradients=int(self._ignored_gradients.total()))
        self._ignored_gradients = RunningCount()

    # The statistics.

    def needs_gradients(self, total_steps: int) -> bool:
        due = self._schedule.refinements(total_steps)
        return bool(self._rule.uses_gradients and due and self._state.step < due[-1])

    def is_new(self, info: Mapping[str, Any]) -> bool:
        """Whether this is of a render that has not been measured yet."""
        return bool(info) and (
            self._last_render is None or self._last_render() is not info["means2d"]
        )

    def measure(self, info: Mapping[str, Any], loss_scale: Tensor | float) -> None:
        """Take in a render's screen gradients. They count once its step is known to be kept."""
        gradients, totals = self._state.gradients, None
        measured = gradients.measure(info, loss_scale, self._kernels) if self.is_new(info) else None
        if measured is not None:
            self._last_render, totals = weakref.ref(info["means2d"]), measured[0]
            self._ignored_gradients.add(measured[1])
        if self.has_replicas:
            # In every step, so that the statistics are the same on all ranks and in a checkpoint.
            own = gradients.rows["sum"]
            totals = own.new_zeros(2, len(own)) if totals is None else totals
            dist.all_reduce(totals)
        if totals is not None:
            gradients.hold(totals)

    # The edits.

    def after_step(
        self,
        step: int,
        total: int,
        scene_scale: float | None,
        *,
        discarded: bool,
        applied: Tensor | None = None,
        check_state: Callable[[], None],
        expect_change: Callable[[], None],
    ) -> None:
        """Refine, reset or nudge, as is due.

        Args:
            discarded: Whether the step's gradients were thrown away or changed.
            applied: A 1 or a 0 [1], if only the device knows yet whether they were used.
            check_state: Called before the rows are read, so that bad ones can be repaired first.
            expect_change: Called for an edit that spoils the scene for a while: an opacity reset,
                or the pruning of oversized Gaussians, which leaves holes.
        """
        state, schedule, rule = self._state, self._schedule, self._rule
        state.step = step
        state.gradients.settle(keep=not discarded if discarded or applied is None else applied)
        refines = step in schedule.refinements(total)
        resets = rule.resets_opacity and schedule.resets_opacity(step, total)
        nudges = not discarded and step < total and type(rule).nudge is not Rule.nudge
        nudges = nudges and (applied is None or bool(applied))  # a nudge waits for the GPU anyway
        checksums = refines or step == total or step % _STEPS_BETWEEN_CHECKSUMS == 0
        if refines or (checksums and self.has_replicas):
            check_state()
        if checksums and self.has_replicas:
            self._compare_replicas()
        if not (refines or resets or nudges):
            return
        budget = schedule.budget(step, total, state.initial_count, self._cap)
        situation = Situation(
            budget=min(budget, state.lowered[1]) if state.lowered else budget,
            scene_scale=float(scene_scale or state.measured_scale),
            progress=min(step / total, 1),
            after_reset=state.counts["opacity_resets"] > 0,
            generator=generator_for(self._seed, "densify", step, self._device),
            images_per_step=schedule.images_per_step,
            shortness=shortness(total, schedule.images_per_step),
            passes=schedule.passes_before(step, total),
            detail=schedule.detail,
        )

        if refines and self._refine(situation)["oversized"]:
            expect_change()
        if resets:
            expect_change()
            self._reset_opacities()
        if not nudges:
            return
        if self._topology.shards is not None:  # each shard needs noise of its own
            purpose = f"nudge {self._topology.ranks.rank}"
            generator = generator_for(self._seed, purpose, step, self._device)
            situation = replace(situation, generator=generator)
        if (nudge := rule.nudge(self._store.standard(), situation)) is not None:
            self._store.overwrite("means", *nudge, keep_moments=True)

    def _compare_replicas(self) -> None:
        if differing := replicas.differing_ranks(self._topology.ranks, self._store.splats):
            replicas.copy_from_rank_zero(self._store)
            self._state.counts["replicas_resynchronised"] += 1
            warn(
                f"By step {self._state.step:,} the Gaussians on ranks {differing} differed from "
                "rank 0's, and were replaced by them. Look for code that changes them on one rank."
            )

    def _refine(self, situation: Situation) -> Counter[str]:
        """Every rank plans the same edit of all the Gaussians, and applies its share."""
        store, topology, gradients = self._store, self._topology, self._state.gradients
        if self._rule.uses_gradients and not topology.ranks.any(gradients.rows["views"].any()):
            warn(
                "No Gaussian has had a finite screen gradient since the last refinement, so none "
                "can grow. Check that the cameras see them, and that the module's `render_info` "
                "is set to the `rasterization` info in every training step."
            )
        seen = topology.ranks.table([gradients.image_size, gradients.absolute]).max(0)
        gradients.image_size, gradients.absolute = int(seen[0]), bool(seen[1])
        plan = self._plan(situation)
        if plan is not None and self._apply(plan[0]):
            self._state.counts += Counter(plan[1])
        else:
            self.lower_budget("a refinement")
            plan = None
        gradients.reset(len(store), self._device)
        return Counter({} if plan is None else plan[1])

    def _plan(self, situation: Situation) -> Refinement | None:
        """None if memory runs out on any rank."""
        topology, gradients, splats = self._topology, self._state.gradients, self._store.standard()
        if (shards := topology.shards) is not None:
            size = shards.total * memory.GATHERED_BYTES
            if not memory.all_have_room(topology.ranks, size, self._device):
                return None
            splats = WholeGeometry(splats, shards, broken_rows(splats))
            gradients = gradients.mapped(topology.whole)
        plan = memory.unless_out_of_memory(lambda: self._rule.refine(splats, gradients, situation))
        return None if topology.ranks.any(plan is None) else plan

    def _apply(self, edit: RowEdit) -> bool:
        """False, with nothing changed, if memory runs out."""
        store, ranks = self._store, self._topology.ranks
        if ranks.size == 1:
            return memory.fits(lambda: self._edit(edit))
        rows = len(edit.source) // (1 if self.has_replicas else ranks.size)
        if fits := memory.all_have_room(ranks, memory.bytes_to_edit(store, rows), self._device):
            self._edit(edit)
        return fits

    def _edit(self, edit: RowEdit) -> None:
        if self._sorts and len(edit.source) >= WORTH_SORTING:
            topology = self._topology
            shards = 1 if topology.shards is None else topology.ranks.size
            edit = in_morton_order(edit, topology.whole(self._store.splats["means"]), shards)
        self._store.edit(edit)

    def _reset_opacities(self) -> None:
        logits = self._store.standard()["opacities"]
        ceiling = logits.new_tensor(max(2 * self._rule.min_opacity, 0.01)).logit()
        self._store.overwrite("opacities", (logits > ceiling).nonzero()[:, 0], ceiling)
        self._state.counts["opacity_resets"] += 1
