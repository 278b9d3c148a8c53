"""`SplatModule`: renders a view, compares it with the photo, and steps."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from lightsplat import _run
from lightsplat._log import log, warn
from lightsplat._scene_module import SceneModule
from lightsplat._seeds import generator_for, global_seed
from lightsplat.callbacks import AnomalyDetector, DensificationScheduler, GradientClamp, NaNRepair
from lightsplat.data.backgrounds import as_backgrounds, scoring_color, target_of
from lightsplat.data.datamodule import SceneDataModule
from lightsplat.data.loaders import Batch, shrink_batch
from lightsplat.data.scene import Frame
from lightsplat.distributed.layout import shards_of
from lightsplat.distributed.ranks import Ranks
from lightsplat.errors import InputError, require_choice, require_number
from lightsplat.gaussians import initial, rows
from lightsplat.optim import FusedAdam, photometric_loss, schedules
from lightsplat.optim.metrics import image_scores
from lightsplat.rendering import BACKENDS, Raw, rasterization
from lightsplat.rendering.conventions import MAX_SH_DEGREE

_STARTS = ("points", "random")


class SplatModule(SceneModule):
    """Gaussian splatting. With no datamodule, it uses the built-in scene.

    Override `compute_loss` to change the loss, and `initial_splats` to add a per-Gaussian tensor.

    Args:
        sh_degree: The degree that colour grows to, from 0 to 3.
        ssim_weight: SSIM's share of the loss. The rest is L1.
        lr: Base learning rates by tensor name, in place of the defaults. "other" is for parameters
            outside the splats.
        init: "points" starts from the capture's points if it has any, and "random" ignores them.
            Or a splat file in the capture's coordinates.
        random_points: How many Gaussians a random start has.
        coarse_to_fine: Train the first part of the run at half size.
        absgrad: Give densification the magnitudes of the pixels' gradients, which cannot cancel.
        antialiased: Fade splats that are smaller than a pixel. Few viewers do the same.
        background: Behind transparent photos and the Gaussians: "black", "white", three numbers, or
            "random", which takes a new colour for each step and is scored over black.
        backend: The `rasterization` backend.
        seed: Decides the start, the order of the views and densification. None takes the seed given
            to `lightning.seed_everything`, or 0.
        default_callbacks: Bring the three guards and a `DensificationScheduler`, except those that
            the Trainer has.

    Attributes:
        splats: `means`, `quats`, `scales` (log), `opacities` (logit), `sh0` and `shN`, in the
            training frame. They are empty until the Trainer's set-up.
        frame: Relates the training frame to the capture's coordinates.
        render_info: The `rasterization` info of the last training step.
    """

    scene_scale = 1.0  # the training frame is normalised

    def __init__(
        self,
        *,
        sh_degree: int = 3,
        ssim_weight: float = 0.2,
        lr: Mapping[str, float] | None = None,
        init: str | os.PathLike[str] = "points",
        random_points: int = 20_000,
        coarse_to_fine: bool = True,
        absgrad: bool = True,
        antialiased: bool = False,
        background: str | Sequence[float] = "black",
        backend: str = "auto",
        seed: int | None = None,
        default_callbacks: bool = True,
    ) -> None:
        super().__init__()
        require_number("sh_degree", sh_degree, 0, MAX_SH_DEGREE, whole=True)
        require_number("ssim_weight", ssim_weight, 0, 1)
        if not (isinstance(init, str | os.PathLike) and (Path(init).suffix or Path(init).is_dir())):
            require_choice("init", init, (*_STARTS, "a splat file's path"))
        self._background = scoring_color(background)
        require_number("random_points", random_points, 1, whole=True)
        require_choice("backend", backend, ("auto", *BACKENDS))
        flags = {"coarse_to_fine": coarse_to_fine, "absgrad": absgrad, "antialiased": antialiased}
        for name, flag in flags.items():
            require_choice(name, flag, (True, False))
        if not isinstance(lr, Mapping | None):
            raise InputError(f"`lr` is {lr!r}. Give rates by name, such as {{'means': 1e-4}}.")
        for name, rate in (lr or {}).items():
            require_number(f"lr.{name}", rate, 0)
        self._seed_given = seed is not None
        seed = global_seed() if seed is None else seed
        require_number("seed", seed, 0, whole=True)

        # As plain Python values, which is all that a checkpoint may hold.
        self.sh_degree, self.ssim_weight = int(sh_degree), float(ssim_weight)
        self.lr = {str(name): float(rate) for name, rate in (lr or {}).items()}
        self.init, self.random_points = os.fspath(init), int(random_points)
        self.background = background if isinstance(background, str) else list(self._background)
        self.coarse_to_fine, self.antialiased = bool(coarse_to_fine), bool(antialiased)
        self.absgrad, self.backend, self.seed = bool(absgrad), backend, int(seed)
        self.default_callbacks = bool(default_callbacks)
        self.save_hyperparameters()
        for name in (
            "sh_degree",
            "ssim_weight",
            "lr",
            "init",
            "random_points",
            "background",
            "seed",
        ):
            self.hparams[name] = getattr(self, name)

        self.splats = nn.ParameterDict()
        self._set_splats(initial.empty_splats(self.sh_degree))
        self.render_info: dict[str, Any] = {}
        self._bad_rows: Tensor | int = 0
        self._untrained_on: str | None = None  # the scene that gave Gaussians not yet trained
        self._first_step, self._images_per_step = 0, 1
        self._resumed_length: int | None = None

    @property
    def num_gaussians(self) -> int:
        """On all ranks together."""
        shards = shards_of(self._trainer)
        return len(self.splats["means"]) if shards is None else shards.total

    # What subclasses change.

    def initial_splats(self, points: Tensor, colors: Tensor) -> dict[str, Tensor]:
        """The per-Gaussian tensors to train, from points [N, 3] and their colours [N, 3]."""
        return initial.splats_from_points(points, colors, self.sh_degree)

    def compute_loss(self, render: Tensor, batch: Batch) -> Tensor:
        """The loss of a render [B, H, W, 3] against `batch["image"]`.

        Both are over this step's background, and black where the photo is masked.
        """
        return photometric_loss(render, batch["image"], self.ssim_weight)

    def render(
        self, viewmats: Tensor, Ks: Tensor, width: int, height: int, **options: Any
    ) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """`rasterization` of the splats from cameras [C, ...] in the training frame."""
        splats = self.splats
        options = {
            "sh_degree": self.sh_degree,
            "rasterize_mode": "antialiased" if self.antialiased else "classic",
            "backend": self.backend,
            "distributed": shards_of(self._trainer) is not None,
        } | options
        colors = options.pop("colors", (splats["sh0"], splats["shN"]))
        geometry = (
            splats["means"],
            splats["quats"],
            Raw(splats["scales"]),
            Raw(splats["opacities"]),
        )
        return rasterization(*geometry, colors, viewmats, Ks, width, height, **options)

    # The steps.

    def forward(self, batch: Batch) -> Tensor:  # [B, H, W, 3], in [0, 1]
        _, height, width, _ = batch["image"].shape
        behind = as_backgrounds(self._background, batch["viewmat"])
        render, _, _ = self.render(batch["viewmat"], batch["K"], width, height, backgrounds=behind)
        return render.clamp(0, 1)

    def target(self, batch: Batch) -> Tensor:  # [B, H, W, 3]
        """What `forward` is scored against."""
        return target_of(batch, self._background)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        step, total = self.global_step, _run.total_steps(self.trainer)
        if not len(batch["image"]):
            return self._loss_of_nothing()
        if self.coarse_to_fine and self.init in _STARTS:
            side = min(batch["image"].shape[1:3])
            batch = shrink_batch(batch, schedules.downscale_at(step, total, side))
        count, height, width, _ = batch["image"].shape
        color = self._background
        if self.background == "random":
            generator = generator_for(self.seed, "background", step)
            color = tuple(torch.rand(3, generator=generator).tolist())
        render, _, self.render_info = self.render(
            *(batch["viewmat"], batch["K"], width, height),
            sh_degree=self._training_degree(),
            absgrad=self.absgrad,
            backgrounds=as_backgrounds(color, batch["viewmat"]),
        )
        target = target_of(batch, color)
        if (mask := batch.get("mask")) is not None:
            render, target = render.where(mask, 0), target.where(mask, 0)
        loss = self.compute_loss(render, batch | {"image": target})

        self._bad_rows = self._bad_rows + self.render_info["n_bad_rows"]
        # Each `self.log` takes about half a millisecond, so most steps go without.
        logged = _run.is_logging_step(self.trainer, step)
        milestone = logged or step in (self._first_step, total - 1)
        if milestone or (step + 1) % 10 == 0:
            self.log("train/loss", loss, prog_bar=True, batch_size=count)
        if milestone:
            error = torch.nn.functional.mse_loss(render.detach(), target.to(render.dtype))
            error = error if mask is None else error / mask.float().mean()
            self.log("train/psnr", -10 * error.log10(), prog_bar=True, batch_size=count)
            gaussians = float(self.num_gaussians)
            self.log("train/gaussians", gaussians, prog_bar=True, batch_size=count)
            self.log("train/bad_rows_culled", float(self._bad_rows), batch_size=count)
        return loss

    def _training_degree(self) -> int:
        if self.init not in _STARTS:  # a file's Gaussians are past the coarse stages
            return self.sh_degree
        step, total = self.global_step, _run.total_steps(self.trainer)
        return schedules.sh_degree_at(step, total, self.sh_degree, self._images_per_step)

    def _loss_of_nothing(self) -> Tensor:
        """Zero, through a camera that sees nothing, so that no other rank is left waiting."""
        means = self.splats["means"]
        blind = (means.new_zeros(1, 4, 4), means.new_zeros(1, 3, 3), 1, 1)
        degree = self._training_degree()
        render, _, self.render_info = self.render(*blind, sh_degree=degree, absgrad=self.absgrad)
        return sum((p.flatten()[:0].sum() for p in self.parameters()), render.sum())

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._score("val", batch)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._score("test", batch)

    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self(batch)[: 0 if "padding" in batch else None]

    def _score(self, stage: str, batch: Batch) -> None:
        scores = image_scores(self(batch), self.target(batch), batch.get("mask"))
        own = [len(batch["image"]), *(float(values.sum()) for values in scores.values())]
        # Summed here, because Lightning would round the ranks' mean batch size down.
        table = Ranks(self.trainer.world_size).table([0] * len(own) if "padding" in batch else own)
        count, *totals = table.sum(0).tolist()
        for name, total in zip(scores, totals, strict=True):
            mean, size = total / count, int(count)
            self.log(f"{stage}/{name}", mean, prog_bar=True, batch_size=size, sync_dist=True)

    # Set-up.

    def configure_callbacks(self) -> list[Callback]:
        kinds = (AnomalyDetector, GradientClamp, NaNRepair, DensificationScheduler)
        present = self.trainer.callbacks
        missing = [kind for kind in kinds if not any(isinstance(c, kind) for c in present)]
        return [kind() for kind in missing] if self.default_callbacks else []

    def _densifier(self) -> DensificationScheduler | None:
        callbacks = self.trainer.callbacks
        return next((c for c in callbacks if isinstance(c, DensificationScheduler)), None)

    def meet_scene(self, data: SceneDataModule) -> None:
        scene = data.scene.fingerprint()
        if len(self.splats["means"]) and self._untrained_on in (None, scene):
            return
        frame = data.scene.normalised_frame()  # the data's own may be another module's
        densifier, device = self._densifier(), self.trainer.strategy.root_device
        cap = densifier.cap(self.splats, device, self.trainer) if densifier else None
        if self.init in _STARTS:
            points, colors = initial.starting_points(
                data.scene,
                data.train_views or data.scene.views,
                frame,
                at_random=self.init == "random",
                random_count=self.random_points,
                max_count=cap,
                generator=generator_for(self.seed, "start"),
            )
            self.start_from(points, colors, frame)
        else:
            with torch.inference_mode(False):
                given = initial.splats_from_file(Path(self.init), frame, self.sh_degree, cap)
                fresh = self.initial_splats(given["means"], initial.base_colors(given["sh0"]))
                self._set_splats(fresh | given)
            self.frame = frame
        self._untrained_on = scene

    def start_from(self, points: Tensor, colors: Tensor, frame: Frame | None = None) -> None:
        """Replace the Gaussians with new ones at `points` [N, 3], of `colors` [N, 3] in [0, 1].

        The points are in the frame of the batches' cameras, where the scene is about 1 across.
        """
        with torch.inference_mode(False):
            self._set_splats(self.initial_splats(*initial.checked_points(points, colors)))
        self.frame, self._untrained_on = frame or Frame(), None

    def _set_splats(self, splats: Mapping[str, Tensor]) -> None:
        rows.count_rows(splats)
        self.splats.clear()
        for name, tensor in splats.items():
            trained = tensor.requires_grad if isinstance(tensor, nn.Parameter) else True
            self.splats[name] = nn.Parameter(
                tensor.detach().to(self.device), trained and tensor.is_floating_point()
            )

    def configure_optimizers(self) -> Any:
        if not self.num_gaussians:
            raise InputError(
                "SplatModule has no Gaussians, and your loaders give it no scene to start from. "
                "Pass a SceneDataModule, or first call `module.start_from(points, colors)`."
            )
        groups = {name: [param] for name, param in self.splats.items()}
        per_gaussian = set(self.splats.values())
        groups["other"] = [param for param in self.parameters() if param not in per_gaussian]
        for name in self.lr:
            require_choice("A key of lr", name, groups)
        optimizer = FusedAdam(
            [
                {"name": name, "params": params, "lr": self.lr.get(name, schedules.base_rate(name))}
                for name, params in groups.items()
                if params
            ],
            eps=1e-15,  # the gradient of one Gaussian among many is tiny
        )
        schedule = schedules.RunSchedule(optimizer, lambda: _run.total_steps(self.trainer))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_start(self) -> None:
        self._untrained_on = None
        total = _run.total_steps(self.trainer)
        if self.global_step and self._resumed_length not in (None, total):
            log.info(
                f"The checkpoint is from a run of {self._resumed_length:,} steps. The schedules "
                f"are rescaled to {total:,}, from step {self.global_step:,} on."
            )
        self._resumed_length, self._first_step = None, self.global_step
        self._images_per_step = _run.images_per_step(self.trainer)
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, schedules.RunSchedule):
                config.scheduler.refresh(self._images_per_step)

    def on_train_end(self) -> None:
        self.render_info = {}  # its graph would stop the module from being copied
        guarded = any(isinstance(c, AnomalyDetector | NaNRepair) for c in self.trainer.callbacks)
        if self._bad_rows and not guarded:  # the guards report each case themselves
            warn(
                f"The renderer culled a bad Gaussian {int(self._bad_rows):,} times, for non-finite "
                "or absurd values. Look for a non-finite loss or too high a learning rate."
            )

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["lightsplat"] = {
            "seed": self.seed,
            "scene": None if self._data is None else self._data.scene.fingerprint(),
            "total_steps": _run.total_steps(self.trainer),
            "bad_rows": int(self._bad_rows),
            "frozen": [name for name, param in self.splats.items() if not param.requires_grad],
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("lightsplat")
        if saved is None:
            raise InputError("This checkpoint is not a SplatModule's. Check its path.")
        if not self._seed_given:
            self.seed = self.hparams["seed"] = saved["seed"]
        self._bad_rows, self._resumed_length = saved["bad_rows"], saved["total_steps"]
        known = set(self.splats)
        rows.resize_for_loading(self.splats, checkpoint["state_dict"], "splats.")
        for name in set(saved["frozen"]) - known:
            self.splats[name].requires_grad_(False)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self._untrained_on = None
        rows.resize_for_loading(self.splats, state_dict, f"{prefix}splats.")
        super()._load_from_state_dict(state_dict, prefix, *args)
