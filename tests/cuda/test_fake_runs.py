"""Whole runs on the fake CUDA device, each beside the same run on the CPU."""

import json
import math
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from support.captures import write_capture
from support.models import At, is_sound, moment, put, rate_times, summary
from support.on_cuda import tiny_data, train
from support.scenes import CAPTURES, relative_error
from support.scoring import score_file
from support.training import assert_same_splats, count, mixed_lenses, psnr

from lightsplat import SceneDataModule, SplatModule, load_splats, replay_bundle
from lightsplat.callbacks import (
    AnomalyDetector,
    DensificationScheduler,
    GradientClamp,
    LastCheckpoint,
    NaNRepair,
    SplatExporter,
)
from lightsplat.cli import main, view
from lightsplat.errors import AnomalyError
from lightsplat.viewing import server


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("adaptive", {"refine_poses": True, "compensate_exposure": True, "background": "random"}),
        ("mcmc", {"floater_weight": 0.01, "needle_weight": 0.1, "antialiased": True}),
    ],
)
def test_a_run_is_refined_and_exported_as_on_the_cpu(card, rule, options):
    def run(device):
        growth = DensificationScheduler(rule, interval=4, opacity_reset_interval=4, stop=8)
        exporter = SplatExporter(f"{device}.ply")
        return train(14, growth, exporter, device=device, module=SplatModule(**options))

    module, expected = run("cuda"), run("cpu")
    assert "lightsplat blend_backward" in card.launches
    assert count(module) == count(expected) == len(load_splats("cuda.ply")["means"])
    assert count(module) > len(tiny_data().scene.points)
    assert psnr(module) == pytest.approx(psnr(expected), abs=0.05)


def test_fisheyes_train_as_on_the_cpu(card):
    module, expected = (
        train(
            7, device=device, data=mixed_lenses(tiny_data()), module=SplatModule(refine_poses=True)
        )
        for device in ("cuda", "cpu")
    )
    assert psnr(module) == pytest.approx(psnr(expected), abs=0.01)
    poses = (each.corrections["poses"].cpu() for each in (module, expected))
    assert relative_error(*poses) < 0.01


def test_a_run_resumes_on_either_device(card):
    class Interrupted(SplatModule):
        def on_train_batch_start(self, batch, index):
            if self.global_step == 6:
                raise ZeroDivisionError

    def growth():
        return DensificationScheduler(interval=4, stop=8)

    with pytest.raises(ZeroDivisionError):
        train(12, growth(), LastCheckpoint("half.ckpt", 6), module=Interrupted())
    whole = train(12, growth())
    for device in ("cuda", "cpu"):
        resumed = train(12, growth(), device=device, ckpt_path="half.ckpt")
        assert count(resumed) == count(whole)
        assert psnr(resumed) == pytest.approx(psnr(whole), abs=0.01)


def test_the_guards_change_no_bit_of_a_healthy_run(card):
    """The renderer's atomic adds come in a random order, so this loss does not use the render."""

    class Shrinking(SplatModule):
        def compute_loss(self, render, batch):
            return sum(tensor.square().mean() for tensor in self.splats.values())

    unguarded = train(6, module=Shrinking(default_callbacks=False, use_priors=False))
    guarded = train(6, DensificationScheduler(start=99), module=Shrinking(use_priors=False))
    assert_same_splats(guarded, unguarded)


def splat(name):
    return lambda module: module.splats[name]


def gradient(name):
    return lambda module: module.splats[name].grad


def scale_gradients(factor):
    return lambda module: [param.grad.mul_(factor) for param in module.parameters()]


def three(**options):
    return [AnomalyDetector(**options), GradientClamp(), NaNRepair()]


BACKWARD = "on_after_backward"
REMEDIES = {
    "dropped_rows": (At(3, put(gradient("means"), 17, math.nan), BACKWARD), three),
    "clamped": (At(7, scale_gradients(1e4), BACKWARD), three),
    "skipped": (At(3, scale_gradients(math.nan), BACKWARD), three),
    "zeroed": (At(3, scale_gradients(math.inf), BACKWARD), lambda: [GradientClamp()]),
    "repaired": (At(3, put(splat("scales"), 5, 89.0)), three),
    "repaired moment": (At(4, put(lambda m: moment(m, m.splats["sh0"]), 5, math.nan)), three),
    "removed": (At(3, put(splat("means"), 5, math.nan)), lambda: three(snapshots="off")),
    "rolled_back": (At(6, rate_times(1e4)), lambda: three(snapshots="cpu")),
    "stopped": (At(range(3, 9), scale_gradients(math.nan), BACKWARD), lambda: three(patience=3)),
}


@pytest.mark.parametrize("remedy", REMEDIES)
def test_each_remedy_is_applied_as_on_the_cpu(card, remedy):
    def run(device):
        fault, guards = REMEDIES[remedy][0], REMEDIES[remedy][1]()
        module, growth = SplatModule(default_callbacks=False), DensificationScheduler(start=99)
        return train(9, fault, growth, *guards, device=device, module=module), guards[0]

    (module, guard), (expected, twin) = run("cuda"), run("cpu")
    assert guard.counts[remedy.split()[0]]
    assert summary(guard) == summary(twin)
    assert [i.origin.name for i in guard.incidents] == [i.origin.name for i in twin.incidents]
    assert is_sound(module)
    assert count(module) == count(expected)


def test_raising_leaves_a_checkpoint_from_before_the_fault(card):
    with pytest.raises(AnomalyError, match=r"splats\.scales"):
        train(5, At(3, put(splat("scales"), 5, 89.0)), AnomalyDetector("raise"))
    saved = torch.load("incidents/last_good.ckpt", map_location="cpu", weights_only=True)
    assert saved["state_dict"]["splats.scales"].max() < 10


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("penalty", [0, 0.01])
def test_a_nan_in_a_photo_is_blamed_on_that_photo(card, device, penalty):
    class Spoilt(SplatModule):
        def on_train_batch_start(self, batch, index):
            if index == 2:
                batch["image"][0, 9, 9, 1], self.spoilt = math.nan, batch["name"][0]

    guard = AnomalyDetector()
    module = train(12, guard, device=device, module=Spoilt(floater_weight=penalty))
    (incident,) = guard.incidents  # a second would mean that the NaN reached the cached photo
    assert (incident.origin.name, incident.image) == ("batch['image']", module.spoilt)
    again = SplatModule(floater_weight=penalty).to(device)
    assert replay_bundle(incident.bundle, again).origin == incident.origin


def blends(card):
    launches = card.launches.count("lightsplat blend_forward")
    card.reset()
    return launches


def test_the_commands_use_the_card_unless_told_otherwise(card, capsys, monkeypatch):
    write_capture(Path("capture"), tiny_data().scene)
    command = ["train", "data.path=capture", "trainer.max_steps=3", "callbacks.renders=null"]
    command.append("guards=none")  # which would score a few views
    main([*command, "out_dir=run"])
    assert blends(card) == 1 + 3 + 1 + 8  # the self-test, training, validation and scoring
    main([*command, "out_dir=on_cpu", "--device", "cpu"])
    assert blends(card) == 0
    main([*command, "out_dir=scored", "trainer.accelerator=cpu", "--device=cuda:0"])
    assert blends(card) == 8
    score = json.loads(Path("run/metrics.json").read_text())["psnr"]

    # The fake device is known only to this thread, and not to a server's.
    monkeypatch.setattr(server, "Server", served := Mock())
    monkeypatch.setattr(view, "_wait", lambda: served.call_args.args[0]["/photos/0"].read())
    for device, flag in (("cuda", []), ("cpu", ["--device", "cpu"])):
        main(["eval", "run", "--json", "scores.json", *flag])
        assert json.loads(Path("scores.json").read_text())["psnr"] == pytest.approx(score, abs=0.01)
        main(["render", "run", "-o", device, *flag])
        main(["render", "run/splat.ply", "-o", f"{device}.gif", "--seconds=0", *flag])
        assert blends(card) == (1 + 1 + 2 if device == "cuda" else 0)
        main(["view", "run", *flag])
        assert blends(card) == (device == "cuda")
    ours, theirs = (np.array(Image.open(next(Path(d, "color").iterdir()))) for d in ("cuda", "cpu"))
    assert np.abs(ours.astype(int) - theirs).max() <= 1

    for words in (["eval", "run"], ["render", "run", "-o", "out"], ["view", "run"], ["train"]):
        with pytest.raises(SystemExit, match="Give auto, cpu, cuda or cuda:N"):
            main([*words, "--device", "gpu"])
    with pytest.raises(SystemExit, match="cuda:5, but torch finds 2 CUDA devices"):
        main(["eval", "run", "--device", "cuda:5"])


def test_replay_uses_the_card_and_compiles_nothing(card, capsys):
    guard = AnomalyDetector()
    train(4, At(2, put(splat("scales"), 5, 89.0)), guard)
    card.reset()
    main(["replay", guard.incidents[0].bundle, "--no-shrink"])
    assert blends(card) == 1
    report = capsys.readouterr().out
    assert "gsplat backend is left out: its kernels have not been compiled" in report
    assert "native     culls bad Gaussians" in report
    main(["replay", guard.incidents[0].bundle, "--no-shrink", "--device", "cpu"])
    assert blends(card) == 0


def test_a_scene_that_outgrows_the_card_is_scored_on_the_cpu(card, caplog, monkeypatch):
    def forward(self, batch, real=SplatModule.forward):
        if batch["image"].is_cuda and not self.trainer.validating:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(self, batch)

    monkeypatch.setattr(SplatModule, "forward", forward)
    write_capture(Path("capture"), tiny_data().scene)
    main(["train", "data.path=capture", "trainer.max_steps=1", "out_dir=run"])
    assert "Scoring on the CPU" in caplog.text
    assert json.loads(Path("run/metrics.json").read_text())["psnr"] > 5


@pytest.mark.captures
def test_a_real_capture_goes_from_the_command_line_to_a_ply_as_on_the_cpu(card):
    def score(device):
        options = ["data.downscale=16", "trainer.max_steps=20", "densify.max_gaussians=1500"]
        options += ["data.holdout_every=32", f"out_dir={device}", f"--device={device}"]
        main(["train", f"data.path='{CAPTURES / 'plush'}'", *options])
        views = SceneDataModule(CAPTURES / "plush", 16, 32).held_out_views
        return score_file(f"{device}/splat.ply", views)

    assert score("cuda") == pytest.approx(score("cpu"), abs=0.1)
    assert card.launches.count("lightsplat adam_from_factors") == 20
