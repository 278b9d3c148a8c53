"""`SplatModule`: prepares a batch, renders it, adjusts its appearance, and adds up the losses."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from lightsplat._compat.lightning import SET_IN_EVERY_HOOK, callbacks_of, class_only, trainer_of
from lightsplat._compat.torch import own_parameters, uncompiled
from lightsplat.callbacks import AnomalyDetector, DensificationScheduler, GradientClamp, NaNRepair
from lightsplat.data.backgrounds import Color, as_backgrounds, scoring_color, target_of
from lightsplat.data.batches import Batch, shrink_batch
from lightsplat.data.scene import Frame
from lightsplat.distributed.ranks import Ranks
from lightsplat.distributed.restarts import join_this_attempt
from lightsplat.distributed.slurm import rank_spawned_workers
from lightsplat.distributed.trainer_topology import shards_of
from lightsplat.errors import InputError
from lightsplat.gaussians import initial
from lightsplat.gaussians.store import SplatStore
from lightsplat.gaussians.table import Table
from lightsplat.kernels import Kernels, choose
from lightsplat.lifecycle import Lifecycle, check_checkpoint, heeds_lenses, refuse_unsupported
from lightsplat.rendering import Cameras, RenderOutput
from lightsplat.rendering.tables import render_table
from lightsplat.runs.clock import StepClock, limit_unlimited_run
from lightsplat.training import depth_prior, schedules
from lightsplat.training.adam import FusedAdam
from lightsplat.training.corrections import Corrections
from lightsplat.training.groups import parameter_groups
from lightsplat.training.losses import (
    depth_loss,
    floater_penalty,
    needle_penalty,
    photometric_loss,
    sum_of_terms,
)
from lightsplat.training.options import STARTS, checked
from lightsplat.training.scoring import mean_scores, pooled_psnr, score_views
from lightsplat.training.step_log import StepLog
from lightsplat.utils.hooks import always_runs, protect_hooks
from lightsplat.utils.seeds import generator_for
from lightsplat.utils.transfers import constant


class SplatModule(LightningModule):
    """Gaussian splatting. With no datamodule, it uses the built-in scene.

    To change it, override `prepare_batch`, `splats_to_render`, `adjust_appearance`, `loss_terms` or
    `initial_splats`. docs/extending.md has examples.

    Args:
        sh_degree: The degree that colour grows to, from 0 to 3.
        ssim_weight: SSIM's share of the loss. The rest is L1.
        lr: Base learning rates by tensor name, in place of the defaults. Other parameters go by
            the name of their submodule, or together as "other".
        cooldown: The share of the run, at its end, over which all rates fall to a tenth.
        init: "points" starts from the capture's points, and adds more where they are missing, from
            depth maps or matches between the photos. "sparse" adds none.
            Or "random", or a splat file in the capture's coordinates.
        random_points: The most Gaussians that a start without the capture's points has.
        coarse_to_fine: Train the first part of the run at half size.
        absgrad: Give densification the magnitudes of the pixels' gradients, which cannot cancel.
        antialiased: Fade splats that are smaller than a pixel. Few viewers do the same.
        compensate_exposure: Learn each training photo's exposure and white balance.
        bilateral_grid: Learn how each training photo's colours differ by place and brightness.
        refine_poses: Learn a correction to each training photo's pose.
        mask_transients: Leave what moved between the photos out of the loss. None does so if the
            capture shows the need.
        depth_map_weight: Of the error against the capture's depth maps, if it has any.
        use_priors: Fade the Gaussians that few photos ask for, bound their size by their distance
            from the cameras, and keep the depth smooth.
        floater_weight: Of a penalty on opacity, which removes what few photos ask for. Try 0.01.
        needle_weight: Of a penalty on Gaussians over ten times as long as wide. Try 0.1.
        background: Behind transparent photos and the Gaussians: "black", "white", three numbers, or
            "random", which takes a new colour for each step and is scored over black.
        backend: The `rasterization` backend.
        lazy_adam: Update only the values that have a gradient, and so only the Gaussians that a
            step draws. Otherwise momentum goes on moving the others, as in the 3DGS paper.
        fused_step: Keep no dense gradients unless something reads them. It changes no result.
        seed: Decides the start, the order of the views and densification. None takes the seed given
            to `lightning.seed_everything`, or 0.
        default_callbacks: Bring the three guards and a `DensificationScheduler`, except those that
            the Trainer has.

    Attributes:
        splats: `means`, `quats`, `scales` (log), `opacities` (logit), `sh0` and `shN`, in the
            training frame. They are empty until the Trainer's set-up.
        frame: Relates the training frame to the capture's coordinates.
        corrections: `exposure`, `grid` and `poses`, if they are learnt, with a row for each view.
        render_info: The `rasterization` info of the last training step.
        last_loss_terms: What `loss_terms` returned in that step.
        renders_depth: Set it if your loss reads `output.depth`, to save a second render.
        sorts_gaussians: Whether the densifier may put the rows in spatial order, which is faster.
    """

    scene_scale = 1.0  # the training frame is normalised
    renders_depth = False
    sorts_gaussians = True

    # Each argument is also an attribute. These are the ones that lightsplat reads.
    sh_degree: int
    ssim_weight: float
    lr: dict[str, float]
    cooldown: float
    init: str
    random_points: int
    coarse_to_fine: bool
    absgrad: bool
    antialiased: bool
    mask_transients: bool | None
    depth_map_weight: float
    use_priors: bool
    floater_weight: float
    needle_weight: float
    background: str | list[float]
    backend: str
    lazy_adam: bool
    fused_step: bool
    seed: int
    default_callbacks: bool

    def __init__(
        self,
        *,
        sh_degree: int = 3,
        ssim_weight: float = 0.2,
        lr: Mapping[str, float] | None = None,
        cooldown: float = 0.4,
        init: str | os.PathLike[str] = "points",
        random_points: int = 20_000,
        coarse_to_fine: bool = True,
        absgrad: bool = True,
        antialiased: bool = False,
        compensate_exposure: bool = False,
        bilateral_grid: bool = False,
        refine_poses: bool = False,
        mask_transients: bool | None = None,
        depth_map_weight: float = 0.03,
        use_priors: bool = True,
        floater_weight: float = 0.0,
        needle_weight: float = 0.0,
        background: str | Sequence[float] = "black",
        backend: str = "auto",
        lazy_adam: bool = True,
        fused_step: bool = True,
        seed: int | None = None,
        default_callbacks: bool = True,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        options = checked(locals())
        self.hparams.update(options)
        vars(self).update(options)

        self.splats = nn.ParameterDict()
        SplatStore(self).replace_all(initial.empty_splats(self.sh_degree), self.device)
        self.corrections = Corrections(
            exposure=compensate_exposure, grid=bilateral_grid, poses=refine_poses
        )
        self.frame = Frame()
        self.render_info: dict[str, Any] = {}
        self.last_loss_terms: dict[str, Tensor] = {}
        self.step_log, self._lifecycle = StepLog(), Lifecycle(seed_given=seed is not None)
        self.register_load_state_dict_pre_hook(_resize_for_loading)

    # A training step, and its hooks in the order in which they run.

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if not len(batch["image"]):
            return self._loss_of_nothing(batch)
        batch = self.prepare_batch(batch)
        output = self._render_batch(batch, self._step_background(), **self._step_options(batch))
        self.render_info = output.info
        output = self.adjust_appearance(output, batch)

        target, mask = target_of(batch, output.background), batch.get("mask")
        if mask is not None:
            output, target = (
                replace(output, color=output.color.where(mask, 0)),
                target.where(mask, 0),
            )
        still = self._without_transients(output, batch | {"image": target})
        terms = self.last_loss_terms = self.loss_terms(output, still)
        loss = self._with_depth_prior(sum_of_terms(terms), terms, output, still)
        psnr = partial(pooled_psnr, output.color, target, mask)
        self.step_log.add(self, loss, terms, psnr, output.info["n_bad_rows"])
        return loss

    @uncompiled
    def prepare_batch(self, batch: Batch) -> Batch:
        """The batch as this training step uses it: at the step's size, and with refined poses."""
        if self.coarse_to_fine and self.init in STARTS:  # a file's Gaussians are past that stage
            clock, side = self.step_clock, min(batch["image"].shape[1:3])
            batch = shrink_batch(batch, schedules.downscale_at(clock.step, clock.total, side))
        return batch | {"viewmat": self.corrections.viewmats(batch)}

    def splats_to_render(self, batch: Batch) -> Table:
        """The Gaussians to draw for this batch, in training and in scoring. By default, `splats`.

        Return other values to deform them. `colors` [N, 3] takes the place of `sh0` and `shN`.
        `rows` [M] draws only the Gaussians with these indices.
        """
        return self.splats

    @uncompiled
    def render(
        self, viewmats: Tensor, Ks: Tensor, width: int, height: int, **options: Any
    ) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """`rasterization` from cameras [C, ...] in the training frame.

        The option `splats`, a result of `splats_to_render`, takes the place of `self.splats`.
        """
        options = {
            "sh_degree": self.sh_degree,
            "rasterize_mode": "antialiased" if self.antialiased else "classic",
            "backend": self.backend,
            "check_unseen": not self.training,  # the guards scan the rest now and then
            "distributed": shards_of(trainer_of(self)) is not None,
        } | options
        splats = options.pop("splats", self.splats)
        given = {
            key: splats[key]
            for key in ("colors", "rows")
            if key not in self.splats and key in splats
        }
        if "colors" in given and "colors" not in options:
            options["sh_degree"] = None
        return render_table(splats, viewmats, Ks, width, height, **given | options)

    def adjust_appearance(self, output: RenderOutput, batch: Batch) -> RenderOutput:
        """The render as this training photo would have taken it. Scoring leaves this out."""
        if "exposure" not in self.corrections and "grid" not in self.corrections:
            return output
        color = output.background
        behind = (1 - output.alpha) * constant(color, output.alpha) if any(color) else 0.0
        return replace(output, color=self.corrections.expose(output.color, behind, batch))

    def loss_terms(self, output: RenderOutput, batch: Batch) -> dict[str, Tensor]:
        """The weighted terms that add up to the loss. Each is logged, and named if it fails.

        `output.color` and `batch["image"]` are over this step's background, and black where the
        photo is masked. Where something has moved, the image is a copy of the render.
        """
        terms = {"photometric": self.compute_loss(output.color, batch)}
        if self._supervises_depth(batch):
            error = depth_loss(output.depth, output.alpha, batch["capture_depth"])
            terms["capture_depth"] = self.depth_map_weight * error
        if "grid" in self.corrections:
            terms["grid"] = self.corrections.grid_roughness(batch)
        if self.floater_weight:
            terms["floaters"] = self.floater_weight * floater_penalty(self.splats)
        if self.needle_weight:
            terms["needles"] = self.needle_weight * needle_penalty(self.splats)
        return terms

    @uncompiled
    def compute_loss(self, render: Tensor, batch: Batch) -> Tensor:
        """The photometric term, of a render [B, H, W, 3] against `batch["image"]`."""
        return photometric_loss(
            render, batch["image"], self.ssim_weight, kernels=self.chosen_kernels
        )

    def _render_batch(self, batch: Batch, background: Color, **options: Any) -> RenderOutput:
        cameras, splats = Cameras.of(batch), self.splats_to_render(batch)
        view = (cameras.viewmats, cameras.Ks, cameras.width, cameras.height)
        # An override of `render` need not know the option `splats` unless it is in use.
        given = cameras.lens_options | ({} if splats is self.splats else {"splats": splats})
        render = partial(self.render, *view, **given)
        image, alpha, info = render(backgrounds=as_backgrounds(background, view[0]), **options)
        color = image if "render_mode" not in options else image[..., :-1]

        @cache
        def depth() -> Tensor:
            return render(render_mode="ED")[0] if color is image else image[..., -1:]

        return RenderOutput(color, alpha, info, cameras, background, depth)

    @uncompiled
    def _without_transients(self, output: RenderOutput, batch: Batch) -> Batch:
        """With the render in place of what moved, which then has no error."""
        image, step = batch["image"], self.step_clock.step
        moved = self._lifecycle.transients.mask(output, image, step, self.mask_transients)
        if moved is None:
            return batch
        still = {"image": output.color.detach().to(image.dtype).where(moved, image)}
        if "capture_depth" in batch:
            still["capture_depth"] = batch["capture_depth"] * ~moved
        return batch | still

    @uncompiled
    def _with_depth_prior(
        self, loss: Tensor, terms: Mapping[str, Tensor], output: RenderOutput, batch: Batch
    ) -> Tensor:
        # The prior's own graph would hide from the guards that the loss has none.
        if not (self._has_depth_prior() and "photometric" in terms and loss.requires_grad):
            return loss
        alpha = output.alpha * batch.get("mask", True)
        return loss + depth_prior.penalty(output.depth, alpha, batch["image"], terms["photometric"])

    def _has_depth_prior(self) -> bool:
        is_due = not (self.step_clock.step + 1) % depth_prior.INTERVAL
        return is_due and self._lifecycle.priors is not None and self._can_render_depth()

    def _supervises_depth(self, batch: Batch) -> bool:
        return "capture_depth" in batch and self.depth_map_weight > 0 and self._can_render_depth()

    def _can_render_depth(self) -> bool:
        # An override of `render` may expect colours alone.
        return self.renders_depth or type(self).render is SplatModule.render

    @uncompiled
    def _step_background(self) -> Color:
        if self.background != "random":
            return scoring_color(self.background)
        generator = generator_for(self.seed, "background", self.step_clock.step)
        return tuple(torch.rand(3, generator=generator).tolist())

    @uncompiled
    def _step_options(self, batch: Batch) -> dict[str, Any]:
        """What a training step asks of `render`."""
        clock, degree = self.step_clock, self.sh_degree
        if self.init in STARTS:
            images = self._lifecycle.images_per_step
            degree = schedules.sh_degree_at(clock.step, clock.total, degree, images)
        options = {"sh_degree": degree, "absgrad": self.absgrad}
        needs_depth = self.renders_depth or self._supervises_depth(batch) or self._has_depth_prior()
        return options | {"render_mode": "RGB+ED"} if needs_depth else options

    def _loss_of_nothing(self, batch: Batch) -> Tensor:
        """Zero, through a camera that sees nothing, so that no other rank is left waiting."""
        means = self.splats["means"]
        blind = (means.new_zeros(1, 4, 4), means.new_zeros(1, 3, 3), 1, 1)
        render, _, self.render_info = self.render(*blind, **self._step_options(batch))
        return sum((p.flatten()[:0].sum() for p in self.parameters()), render.sum())

    # Scoring.

    def forward(self, batch: Batch) -> Tensor:  # [B, H, W, 3], in [0, 1]
        output = self._render_batch(batch, scoring_color(self.background))
        return output.color.clamp(0, 1)

    def target(self, batch: Batch) -> Tensor:  # [B, H, W, 3]
        """What `forward` is scored against."""
        return target_of(batch, scoring_color(self.background))

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._log_scores("val", batch)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._log_scores("test", batch)

    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self(batch)[: 0 if "padding" in batch else None]

    def _log_scores(self, stage: str, batch: Batch) -> None:
        # Averaged over the ranks here, because Lightning would round their mean batch size down.
        means, count = mean_scores(score_views(self, [batch]), Ranks(self.trainer.world_size))
        for name, mean in means.items():
            self.log(f"{stage}/{name}", mean, prog_bar=True, batch_size=count, sync_dist=True)

    # The Gaussians and their optimiser.

    @property
    def num_gaussians(self) -> int:
        """On all ranks together."""
        shards = shards_of(trainer_of(self))
        return len(self.splats["means"]) if shards is None else shards.total

    @property
    def chosen_kernels(self) -> Kernels:
        """What `backend` stands for on the Gaussians' device."""
        means = self.splats["means"]
        return choose(self.backend, means.device, means.dtype)

    @cached_property
    def renders_fisheyes(self) -> bool:
        """Whether a `SceneDataModule` may leave them whole. A subclass may set it to True."""
        return heeds_lenses(self)

    @property
    def corrects_photos(self) -> bool:
        """Whether training sees the photos otherwise than scoring does."""
        return bool(self.corrections or self.mask_transients or self._lifecycle.transients.found)

    @property
    def step_clock(self) -> StepClock:
        return StepClock(self.trainer)

    def initial_splats(self, points: Tensor, colors: Tensor) -> dict[str, Tensor]:
        """The per-Gaussian tensors to train, from points [N, 3] and their colours [N, 3]."""
        return initial.splats_from_points(points, colors, self.sh_degree)

    def start_from(self, points: Tensor, colors: Tensor, frame: Frame | None = None) -> None:
        """Replace the Gaussians with new ones at `points` [N, 3], of `colors` [N, 3] in [0, 1].

        The points are in the frame of the batches' cameras, where the scene is about 1 across.
        """
        with torch.inference_mode(False):
            splats = self.initial_splats(*initial.checked_points(points, colors))
            SplatStore(self).replace_all(splats, self.device)
        self.frame, self._lifecycle.started_on = frame or Frame(), None

    def configure_optimizers(self) -> Any:
        if not self.num_gaussians:
            raise InputError(
                "SplatModule has no Gaussians, and your loaders give it no scene to start from. "
                "Pass a SceneDataModule, or first call `module.start_from(points, colors)`."
            )
        groups = parameter_groups(self, {**self.splats, **self.corrections}, self.lr)
        for group in groups:
            group["lazy"] = self.lazy_adam and group["name"] in self.splats
        # A tiny `eps`, because the gradient of one Gaussian among many is tiny.
        optimizer = FusedAdam(groups, eps=1e-15, kernels=self.chosen_kernels)
        schedule = schedules.RunSchedule(optimizer, lambda: self.step_clock.total, self.cooldown)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        fused = self._lifecycle.fused_step
        if fused is None or args or kwargs:
            return super().backward(loss, *args, **kwargs)
        with fused.backward_pass(own_parameters(self.splats)):
            super().backward(loss)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for param in self.splats.values() if set_to_none else ():
            param.grad = None  # torch would first read it, and so compute it
        super().zero_grad(set_to_none)

    def configure_callbacks(self) -> list[Callback]:
        kinds = (AnomalyDetector, GradientClamp, NaNRepair, DensificationScheduler)
        missing = [kind for kind in kinds if not callbacks_of(self.trainer, kind)]
        return [kind() for kind in missing] if self.default_callbacks else []

    # Lightning's other hooks. lifecycle.py does their work.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        protect_hooks(SplatModule, cls)

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning names the running hook about 50 times a step, and torch's checks are slow.
        if name in SET_IN_EVERY_HOOK:
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        # The last moment at which a bare Trainer differs from one with max_epochs=1000.
        if trainer is not None and trainer.state.fn == "fit":
            limit_unlimited_run(trainer)
            rank_spawned_workers(trainer)
            join_this_attempt(trainer)
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]

    @class_only
    def load_from_checkpoint(cls: Any, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        check_checkpoint(checkpoint_path)
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    @always_runs
    def prepare_data(self) -> None:
        refuse_unsupported(self.trainer, self.backend)  # before a datamodule loads its data

    @always_runs
    def setup(self, stage: str) -> None:
        self._lifecycle.setup(self, stage)

    @always_runs
    def teardown(self, stage: str) -> None:
        self._lifecycle.teardown(stage)

    @always_runs
    def on_train_start(self) -> None:
        self._lifecycle.start_training(self)

    @always_runs
    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._lifecycle.start_batch(self)

    @always_runs
    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        # Lightning validates at the end of an epoch or on a stop, but not on reaching max_steps.
        if self.global_step == self.trainer.max_steps:
            self.trainer.should_stop = True

    @always_runs
    def on_train_end(self) -> None:
        self._lifecycle.end_training(self)

    @always_runs
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._lifecycle.save(self, checkpoint)

    @always_runs
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._lifecycle.load(self, checkpoint)

    def train_dataloader(self) -> Any:
        return data.train_dataloader() if (data := self._lifecycle.data) else []

    def val_dataloader(self) -> Any:
        return data.val_dataloader() if (data := self._lifecycle.data) else []

    def test_dataloader(self) -> Any:
        return data.test_dataloader() if (data := self._lifecycle.data) else []

    def predict_dataloader(self) -> Any:
        return data.predict_dataloader() if (data := self._lifecycle.data) else []

    # The frame is no buffer, because a change of precision would round that.
    def get_extra_state(self) -> Tensor:
        return torch.tensor([*self.frame.origin, self.frame.scale], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        *origin, scale = state.tolist()
        self.frame, self._lifecycle.started_on = Frame(tuple(origin), scale), None
        if self._lifecycle.data is not None:
            self._lifecycle.data.frame = self.frame


def _resize_for_loading(module: SplatModule, state_dict: Any, prefix: str, *_: Any) -> None:
    SplatStore(module).resize_for_loading(state_dict, prefix)
