"""A `SplatModule` around its steps: finding its data, starting its Gaussians, and checkpoints."""

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightsplat import _native
from lightsplat._compat.lightning import callbacks_of, data_source
from lightsplat.callbacks import AnomalyDetector, DensificationScheduler, NaNRepair
from lightsplat.callbacks._requeue import RequeueBetweenSteps
from lightsplat.callbacks._time_budget import TimeBudget
from lightsplat.data.backgrounds import scoring_color
from lightsplat.data.datamodule import SceneDataModule
from lightsplat.data.loaders import ViewLoader
from lightsplat.data.scene import Scene
from lightsplat.densification.memory import fits
from lightsplat.distributed.trainer_topology import is_fsdp, shards_of
from lightsplat.errors import InputError, UnsupportedError
from lightsplat.gaussians import initial
from lightsplat.gaussians.store import SplatStore
from lightsplat.kernels import choose, deferral
from lightsplat.kernels.choice import require_ready
from lightsplat.runs.checkpoints import write_atomically
from lightsplat.runs.clock import timer_of
from lightsplat.runs.integrity import require_whole
from lightsplat.runs.versions import require_known_version, stamped
from lightsplat.training.adam import FusedAdam
from lightsplat.training.corrections import move_rows
from lightsplat.training.fused_step import FusedStep
from lightsplat.training.options import STARTS, plain
from lightsplat.training.priors import Priors
from lightsplat.training.schedules import RunSchedule, work_at
from lightsplat.training.transients import Transients
from lightsplat.utils.console import forgive_console
from lightsplat.utils.files import as_path
from lightsplat.utils.log import log, warn
from lightsplat.utils.seeds import generator_for
from lightsplat.utils.transfers import RunningCount

if TYPE_CHECKING:
    from lightsplat.module import SplatModule


def refuse_unsupported(trainer: Trainer, backend: str, *, use_device: bool = True) -> None:
    """Raise unless the Trainer's settings have a renderer. `use_device` allows the self-test."""
    device, precision = trainer.strategy.root_device, trainer.precision
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(
            f'lightsplat has no renderer for "{device.type}". Pass `Trainer(accelerator="cpu")`.'
        )
    if precision in ("16-true", "bf16-true"):
        raise UnsupportedError(
            f'precision="{precision}" would store the Gaussians in 16 bits, too few to place them. '
            f'Use "32-true" or "{precision.replace("true", "mixed")}".'
        )
    if is_fsdp(trainer):
        raise UnsupportedError(
            'FSDP would gather every Gaussian on every device in each step. Use strategy="sharded".'
        )
    dtype = torch.float64 if precision == "64-true" else torch.float32
    if use_device:
        choose(backend, device, dtype).load(device)
    else:
        require_ready(backend, device, dtype)


def check_checkpoint(source: object) -> None:
    """Refuse a damaged file. What is no file here is left to Lightning."""
    is_place = isinstance(source, str | Path) and not str(source).startswith(("http:", "https:"))
    if is_place and (path := as_path(str(source))).is_file():
        require_whole(path)


class Lifecycle:
    """What a module must remember between Lightning's hooks."""

    def __init__(self, *, seed_given: bool) -> None:
        self.data: SceneDataModule | None = None  # while a Trainer's entry point runs
        self.started_on: object = None  # the poses that gave the Gaussians, until they are trained
        self.images_per_step = 1
        self.fused_step: FusedStep | None = None  # during training
        self.transients = Transients()
        self._seed_given = seed_given
        self.priors: Priors | None = None  # during training
        self._origin: Any = None  # the poses of the capture that the Gaussians were made from
        self._step_begun = 0  # the last one, which may have several batches
        self._resumed_length: int | None = None

    @cached_property
    def builtin_data(self) -> SceneDataModule:
        return SceneDataModule()

    def setup(self, module: "SplatModule", stage: str) -> None:
        trainer = module.trainer
        refuse_unsupported(trainer, module.backend)
        _native.leave_forked_pool()
        write_atomically(trainer)
        if stage == "fit":
            forgive_console()
            RequeueBetweenSteps.add_if_needed(trainer)
        source = data_source(trainer, stage)
        if source is module:
            source = getattr(trainer, "datamodule", None) or self.builtin_data
        elif isinstance(source, ViewLoader):
            source = source.data
        self.data = data = source if isinstance(source, SceneDataModule) else None
        if data is not None:
            self._set_up_with(module, data, stage)
        if stage == "fit":
            shrinks = module.coarse_to_fine and module.init in STARTS
            side = min(data.scene.views[0].size) if data is not None and shrinks else 0
            TimeBudget.add_if_needed(trainer, partial(work_at, shorter_side=side))

    def _set_up_with(self, module: "SplatModule", data: SceneDataModule, stage: str) -> None:
        data.trainer = module.trainer
        data.setup(stage)
        with torch.inference_mode(False):
            self._start_gaussians(module, data)
            if stage == "fit":  # scoring uses no corrections, and must not clear them
                module.corrections.fit_to(len(data.scene.views))
        data.frame = module.frame

    def _start_gaussians(self, module: "SplatModule", data: SceneDataModule) -> None:
        """Unless they were given, trained, or made from this same capture."""
        poses, trainer = data.scene.poses(), module.trainer
        if len(module.splats["means"]) and self.started_on in (None, poses):
            return
        frame = data.scene.normalised_frame()  # `data.frame` may be that of another module
        densifiers = callbacks_of(trainer, DensificationScheduler)
        cap = densifiers[0].count_limit(module.splats, trainer) if densifiers else None
        if module.init in STARTS:
            points, colors = initial.starting_points(
                data.scene,
                data.train_views or data.scene.views,
                frame,
                kind=module.init,
                random_count=module.random_points,
                max_count=cap,
                generator=generator_for(module.seed, "start"),
                background=scoring_color(module.background),
            )
            # All ranks take rank 0's points, since rounding can differ between processors.
            shared = trainer.strategy.broadcast((points.numpy(), colors.numpy()))
            module.start_from(torch.from_numpy(shared[0]), torch.from_numpy(shared[1]), frame)
            if module.init == "points":
                initial.make_more_opaque(module.splats)
        else:
            given = initial.splats_from_file(
                Path(module.init), frame, module.sh_degree, cap, module.antialiased
            )
            fresh = module.initial_splats(given["means"], initial.base_colors(given["sh0"]))
            SplatStore(module).replace_all(fresh | given, module.device)
            module.frame = frame
        self.started_on, self._origin = poses, poses if module.init in STARTS else None

    def teardown(self, stage: str) -> None:
        if self.data is not None:  # Lightning tears down only a datamodule that it was given
            SceneDataModule.teardown(self.data, stage)
        self.data = None

    def start_training(self, module: "SplatModule") -> None:
        clock = module.step_clock
        is_rescaled = clock.step and self._resumed_length not in (None, clock.total)
        if is_rescaled and not timer_of(module.trainer):
            log.info(
                f"The checkpoint is from a run of {self._resumed_length:,} steps. The schedules "
                f"are rescaled to {clock.total:,}, from step {clock.step:,} on."
            )
        self.started_on = self._resumed_length = None
        self.images_per_step = clock.images_per_step()
        self.transients = self.transients if clock.step else Transients()
        module.step_log.restart()
        self.fused_step = FusedStep(_obstacle_to_fusing(module))
        self.fused_step.announce()
        self._step_begun = self._step_begun if clock.step else 0
        # Gaussians from elsewhere may hold more than these photos show, and that would fade away.
        if module.use_priors and self.data is not None and self._is_origin(self.data):
            views, means = self.data.train_views, module.splats["means"]
            self.priors = Priors(views, module.frame, self.images_per_step, means)
        for config in module.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, RunSchedule):
                config.scheduler.refresh(self.images_per_step)

    def _is_origin(self, data: SceneDataModule) -> bool:
        return self._origin is not None and data.scene.has_poses(self._origin)

    def start_batch(self, module: "SplatModule") -> None:
        if (step := module.step_clock.step) == self._step_begun:
            return
        self._step_begun = step
        if module.mask_transients is None:
            self.transients.check(step, module.trainer.world_size)
        if self.priors is not None and not step % self.priors.interval:
            self.priors.apply(module.splats, _rates_of(module))

    def end_training(self, module: "SplatModule") -> None:
        # These hold autograd's graph or a CUDA event, with which the module could not be copied.
        module.render_info, module.last_loss_terms, self.fused_step = {}, {}, None
        self.priors = None
        _native.release_freed_memory()
        # Lightning's teardown would read the last step's `.grad`, even with no memory for it.
        if not fits(lambda: deferral.pay(module.splats.values())):
            module.zero_grad()
        module.step_log.restart()
        guarded = any(callbacks_of(module.trainer, kind) for kind in (AnomalyDetector, NaNRepair))
        if (
            culled := int(module.step_log.bad_rows.total())
        ) and not guarded:  # guards report each case
            warn(
                f"The renderer culled a bad Gaussian {culled:,} times, for non-finite or absurd "
                "values. Look for a non-finite loss or too high a learning rate."
            )

    def save(self, module: "SplatModule", checkpoint: dict[str, Any]) -> None:
        state = {
            "seed": module.seed,
            "poses": None if self.data is None else self.data.scene.poses(),
            "reads_marks": True,  # of bad frames and test frames, which decide the views
            "total_steps": module.step_clock.total,
            "bad_rows": int(module.step_log.bad_rows.total()),
            "origin": self._origin,
            "step_begun": self._step_begun,
            "transients": self.transients.state_dict(),
            "frozen": [name for name, param in module.splats.items() if not param.requires_grad],
            "own_rendering": _overrides(module, "splats_to_render", "render", "forward"),
        }
        checkpoint["lightsplat"] = stamped(state)
        if "hyper_parameters" in checkpoint:
            checkpoint["hyper_parameters"] = plain(checkpoint["hyper_parameters"])

    def load(self, module: "SplatModule", checkpoint: dict[str, Any]) -> None:
        if (saved := checkpoint.get("lightsplat")) is None:
            # Such a subclass may read checkpoints of its own making.
            if _overrides(module, "on_load_checkpoint"):
                return
            raise InputError("This checkpoint is not a SplatModule's. Check its path.")
        require_known_version(saved)
        if not self._seed_given:
            module.seed = module.hparams["seed"] = saved["seed"]
        module.step_log.bad_rows = RunningCount(saved["bad_rows"])
        self._origin, self._step_begun = saved.get("origin"), saved.get("step_begun", 0)
        if "transients" in saved:
            self.transients.load_state_dict(saved["transients"])
        self._resumed_length = saved["total_steps"]
        if self.data is not None and (places := views_moved(saved, self.data.scene)):
            move_rows(checkpoint, places)
        known = set(module.splats)
        SplatStore(module).resize_for_loading(checkpoint["state_dict"])
        for name in set(saved["frozen"]) - known:
            module.splats[name].requires_grad_(False)


def views_moved(saved: Mapping[str, Any], scene: Scene) -> list[int | None] | None:
    """Where each view was in a first release's run of this capture, if it then had other views.

    That release kept the frames that are marked as bad, and left out the test frames.
    """
    poses = saved.get("poses")
    if saved.get("reads_marks") or not poses or scene.has_poses(poses):
        return None
    places = scene.places_among(poses)
    shared = len(places) - places.count(None)
    return places if 2 * shared > min(len(places), len(poses)) else None


def _rates_of(module: "SplatModule") -> dict[str, float]:
    """The present learning rates of those of the Gaussians' tensors that are being trained."""
    groups = (group for optimizer in module.trainer.optimizers for group in optimizer.param_groups)
    rates = {param: float(group["lr"]) for group in groups for param in group["params"]}
    return {name: rates.get(p, 0) for name, p in module.splats.items() if p.requires_grad}


def _obstacle_to_fusing(module: "SplatModule") -> str | None:
    trainer, backend = module.trainer, module.chosen_kernels.name
    if not module.fused_step:
        return "`fused_step` is off"
    if backend != "native":
        return f"the backend is {backend!r}"
    if not isinstance(trainer.strategy, SingleDeviceStrategy) and shards_of(trainer) is None:
        return f"{type(trainer.strategy).__name__} averages the gradients over the ranks"
    adams = (optimizer for optimizer in trainer.optimizers if isinstance(optimizer, FusedAdam))
    if not any(group.get("lazy") for adam in adams for group in adam.param_groups):
        return "the optimiser is not a lazy `FusedAdam`"
    return None


def heeds_lenses(module: "SplatModule") -> bool:
    """False if a subclass may render by itself, and so take a fisheye's `K` for a pinhole's."""
    steps = ("training_step", "validation_step", "test_step", "predict_step")
    return not _overrides(module, *steps, "forward", "render", "compute_loss")


def _overrides(module: "SplatModule", *methods: str) -> list[str]:
    """Those of the methods that a subclass has replaced, as "Class.method"."""
    kind = type(module)
    own = (name for name in methods if getattr(kind, name).__module__ != "lightsplat.module")
    return [f"{kind.__name__}.{name}" for name in own]
