"""`DensificationScheduler`: decides when the Gaussians are refined, and lets a rule decide how."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightsplat import _native
from lightsplat._compat.spawning import ReturnsFromWorkers
from lightsplat.callbacks._fit import Fit, FitCallback
from lightsplat.callbacks._memory import SHARE_KEPT, StepRetries
from lightsplat.data.loaders import ViewLoader
from lightsplat.data.scene import by_photo
from lightsplat.densification import Rule, ScreenGradients
from lightsplat.densification.engine import DensificationEngine, DensificationState, rule_of
from lightsplat.densification.schedule import RefinementSchedule, gaussians_that_fit
from lightsplat.distributed.strategy import ShardedSplatStrategy
from lightsplat.distributed.trainer_topology import can_edit_rows, shards_of
from lightsplat.errors import UnsupportedError, require_number
from lightsplat.gaussians.layout import SplatLayout
from lightsplat.gaussians.store import SplatStore, module_attribute
from lightsplat.gaussians.table import Table
from lightsplat.kernels.conventions import as_info
from lightsplat.utils.log import warn
from lightsplat.utils.memory import is_out_of_memory


class DensificationScheduler(FitCallback, ReturnsFromWorkers):
    """Adds and removes Gaussians during training, in any module with `splats` and `render_info`.

    Args:
        rule: "adaptive", "mcmc", or a `lightsplat.densification.Rule` with options of its own.
        max_gaussians: The count budget grows to this. None gives what fits the device's memory.
        start: When refinement starts. A float is a share of the run, and an int is a step.
        stop: When it stops, in the same way.
        interval: Steps between refinements. None scales it to the run.
        opacity_reset_interval: Steps between opacity resets, for a rule that has them. 0 is none,
            and None scales it to the run.
        detail: From 0 to 3: how much more "adaptive" grows where over 20 photos of a
            `SceneDataModule` agree. With 100, 1 divides its default threshold by 3.3, and 2 by 11.
        scene_scale: The scene's size in the units of `means`. None takes the module's
            `scene_scale`, or else measures the initial Gaussians.
        splats_attr: The module's attribute that holds the splats.
        info_attr: The module's attribute that holds the last `rasterization` info.
        layout: The splats' names and activations, unless they are as in gsplat, nerfstudio or the
            original 3DGS code.

    Attributes:
        counts: How many Gaussians have met each fate, such as "split" or "broken".
    """

    def __init__(
        self,
        rule: str | Rule = "adaptive",
        *,
        max_gaussians: int | None = None,
        start: float = 0.02,
        stop: float = 0.6,
        interval: int | None = None,
        opacity_reset_interval: int | None = 0,
        detail: float = 1.0,
        scene_scale: float | None = None,
        splats_attr: str = "splats",
        info_attr: str = "render_info",
        layout: SplatLayout | None = None,
    ) -> None:
        if max_gaussians is not None:
            require_number("max_gaussians", max_gaussians, 1, whole=True)
        if scene_scale is not None:
            require_number("scene_scale", scene_scale, 1e-30)
        self.rule = rule_of(rule)
        self.max_gaussians = max_gaussians
        self.scene_scale = scene_scale
        self.splats_attr = splats_attr
        self.info_attr = info_attr
        self.layout = layout
        self._schedule = RefinementSchedule(
            start, stop, interval, opacity_reset_interval, detail=detail
        )
        self._state = DensificationState(ScreenGradients(), Counter())
        self._engine: DensificationEngine | None = None  # during training
        self._measures = False  # whether the present batch's screen gradients are needed
        self._retries: StepRetries | None = None  # likewise
        self._loss_scale: Tensor | float = 1.0
        self._resize_hook: Any = None

    @property
    def counts(self) -> Counter[str]:
        return self._state.counts

    def count_limit(self, splats: Table, trainer: Trainer) -> int:
        """`max_gaussians`, or its default for Gaussians like these on the Trainer's devices."""
        if self.max_gaussians is not None:
            return self.max_gaussians
        fit = gaussians_that_fit(splats, device := trainer.strategy.root_device)
        fit //= trainer.num_devices if device.type == "cpu" else 1  # which share one memory
        fit *= trainer.world_size if isinstance(trainer.strategy, ShardedSplatStrategy) else 1
        return min(fit, self.rule.default_max_gaussians or fit)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not can_edit_rows(trainer):
            raise UnsupportedError(
                f"{type(trainer.strategy).__name__} cannot follow a change in the number of "
                'Gaussians. Use strategy="sharded", which also splits them over the devices.'
            )
        _native.leave_forked_pool()
        Fit.of(trainer).densified.add(self.splats_attr)
        Fit.of(trainer).policy.include({"layout": self.layout})
        self._remove_resize_hook()
        self._resize_hook = self.loading_weights(pl_module)

    def loading_weights(self, module: LightningModule) -> Any:
        """Lets the module load weights that hold another number of Gaussians."""

        def resize(module: LightningModule, state: dict[str, Any], prefix: str, *_: Any) -> None:
            SplatStore(module, self.splats_attr, layout=self.layout).resize_for_loading(
                state, prefix
            )

        return module.register_load_state_dict_pre_hook(resize)

    def _remove_resize_hook(self) -> None:
        if self._resize_hook is not None:
            self._resize_hook.remove()
            self._resize_hook = None

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._remove_resize_hook()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._remove_resize_hook()
        clock, store = (fit := Fit.of(trainer)).clock, fit.store(self.splats_attr)
        loader = trainer.train_dataloader
        photos = len(by_photo(loader.views)) if isinstance(loader, ViewLoader) else None
        schedule = replace(self._schedule, images_per_step=clock.images_per_step(), photos=photos)
        if clock.total >= 100 and not schedule.refinements(clock.total):
            warn(
                f"No refinement falls between `start` and `stop` in these {clock.total:,} steps. A "
                "float is a share of the run, and an int is a step."
            )
        cap = self.count_limit(store.splats, trainer)
        self._engine = DensificationEngine(
            self._state,
            self.rule,
            schedule,
            store,
            fit.topology,
            fit.kernels,
            clock.seed,
            cap,
            sorts=getattr(pl_module, "sorts_gaussians", False),
        )
        self._engine.start(clock.step)
        if not clock.step:
            self._engine.sort_if_refining(clock.total)
        # A checkpoint may have been saved between a step and this callback's turn.
        self._after_step(self._engine, fit)
        self._state.gradients.settle(keep=False)  # accumulation that was cut short begins again
        self._retries = StepRetries(fit, self._engine)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        total = Fit.of(trainer).clock.total
        self._measures = self._engine is not None and self._engine.needs_gradients(total)
        # Read now, because the scaler changes its factor straight after the step.
        self._loss_scale = 1 / trainer.accumulate_grad_batches
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            one = torch.ones((), device=trainer.strategy.root_device)
            self._loss_scale = self._loss_scale * scaler.scale(one)

    def _needed_info(self, trainer: Trainer) -> Mapping[str, Any] | None:
        """That of the module's last render, while a refinement that needs gradients is to come."""
        if not self._measures:
            return None
        info = module_attribute(trainer.lightning_module, self.info_attr, "info_attr")
        return as_info(info, self.info_attr)

    def on_before_backward(self, trainer: Trainer, *_: Any) -> None:
        if (info := self._needed_info(trainer)) and info["means2d"].requires_grad:
            info["means2d"].retain_grad()

    def on_after_backward(self, trainer: Trainer, *_: Any) -> None:
        if self._engine is not None and (info := self._needed_info(trainer)) is not None:
            self._engine.measure(info, self._loss_scale)

    def on_before_optimizer_step(self, *_: Any) -> None:
        if self._retries is not None:
            self._retries.is_updating = True

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._engine is not None:
            # For a module that calls `loss.backward()` itself, which DDP does not allow.
            if not self._engine.has_replicas:
                self.on_after_backward(trainer)
            self._after_step(self._engine, Fit.of(trainer))

    def _after_step(self, engine: DensificationEngine, fit: Fit) -> None:
        if (step := fit.clock.step) == self._state.step:  # gradients are still being accumulated
            return
        scale = self.scene_scale or getattr(fit.trainer.lightning_module, "scene_scale", None)
        report = fit.end_step()
        store = fit.store(self.splats_attr)
        before, rows = self._state.step, store.version
        try:
            engine.after_step(
                step,
                fit.clock.total,
                scale,
                discarded=report.discarded,
                applied=report.applied,
                check_state=fit.check_state,
                expect_change=fit.expect_change,
            )
        except BaseException:
            self._state.step = before  # a run that resumes from here still has this to do
            if store.version != rows:
                fit.mark_provisional()
            raise

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._end_retries()
        if self._engine is not None and self._engine.has_replicas and is_out_of_memory(exception):
            self._engine.lower_budget("a step", SHARE_KEPT)  # for the run that resumes

    def _end_retries(self) -> None:
        if self._retries is not None:
            self._retries.close()
            self._retries = None

    def on_train_end(self, *_: Any) -> None:
        self._end_retries()
        if self._engine is not None:
            self._engine.settle_counts()
            self._state.gradients, self._engine = self._engine.whole_statistics(), None

    def on_save_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        if self._engine is not None and shards_of(trainer) is not None:
            whole = self._engine.whole_statistics()
            checkpoint["callbacks"][self.state_key]["gradients"] = whole.state_dict()

    def state_dict(self) -> dict[str, Any]:
        if self._engine is not None:
            self._engine.settle_counts()
        return self._state.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engine": None, "_retries": None}
