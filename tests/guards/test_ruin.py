"""A run that ends ruined, or has lost many steps, never looks like a success."""

import json
from pathlib import Path

import lightning as L
import pytest
import torch
from support.models import (
    At,
    Regressor,
    assert_identical,
    batches,
    guards,
    rate_times,
    score,
    spoilt,
    summary,
    train,
)
from support.training import assert_same_splats, fit, psnr

from lightsplat import SplatModule, load_splats
from lightsplat.callbacks import AnomalyDetector, DensificationScheduler, SplatExporter
from lightsplat.cli import main
from lightsplat.densification import AdaptiveRule


def with_nans(count, in_twenty):
    data = batches(count)
    return [spoilt(b, "nan") if i % 20 >= 20 - in_twenty else b for i, b in enumerate(data)]


@pytest.mark.parametrize(("in_twenty", "fails"), [(3, False), (10, True)])
def test_a_run_that_skips_many_of_its_steps_has_failed(in_twenty, fails, caplog):
    detector = AnomalyDetector(rerun=False)
    assert train(Regressor(), with_nans(200, in_twenty), detector).global_step == 200
    assert detector.stopped == ("this run has failed" in caplog.text) == fails
    assert ("100 of 200 steps were skipped" in str(detector.incidents[-1])) == fails


def test_a_run_that_skips_most_steps_ends_early_and_can_be_resumed():
    detector = AnomalyDetector(rerun=False)
    assert train(Regressor(), with_nans(400, 19), detector).global_step < 250
    assert summary(detector)[-1][1:] == ("lost_steps", "stopped")
    train(Regressor(), batches(260), detector, ckpt_path=detector.incidents[-1].checkpoint)
    assert not detector.stopped


def growing(rate):
    return At(range(100, 9999), lambda m: m.net[-1].weight.mul_(1 + rate * (m.global_step - 100)))


def sgd(params):
    return torch.optim.SGD(params, 0.01)


def test_a_slow_explosion_ends_as_a_failure_in_a_good_state():
    three, best = guards(), score(train(Regressor(optimizer=sgd), batches(100)))
    module = train(Regressor(optimizer=sgd), batches(600), growing(2e-3), *three)
    assert three[0].stopped
    assert score(module) < 3 * best
    saved = torch.load(three[0].incidents[-1].checkpoint, weights_only=True)["state_dict"]
    assert_identical(saved, dict(module.state_dict()))


def test_a_loss_that_creeps_over_its_start_is_reported_and_left_alone():
    def run(*callbacks):
        drift = At(range(100, 400), lambda m: m.net[-1].bias.add_(0.002 * (m.global_step - 100)))
        return train(Regressor(), batches(400), drift, *callbacks)

    three = guards()
    assert_identical(run(*three), run())
    assert summary(three[0]) == [(399, "degraded")]


def test_a_rate_that_stays_too_high_is_lowered_until_it_falls_again():
    three, clean = guards(), train(Regressor(), batches(116))
    leap = At(50, rate_times(1e4)), At(90, rate_times(1e-4))
    module = train(Regressor(), batches(120), *leap, *three)
    assert three[0].counts == {"divergence": 4, "rolled_back": 4, "lowered_rate": 1}
    assert score(module) < 1.2 * score(clean)
    assert module.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(3e-3)


class AfterStep(L.Callback):
    def __init__(self, steps, change):
        self.steps, self.change = steps, change

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step in self.steps:
            self.change(module.splats)


def shuffle(splats):
    splats["means"].copy_(splats["means"].flip(0))


def scene(steps, *callbacks, **options):
    return fit(steps, *callbacks, module=SplatModule(default_callbacks=False, **options))


@pytest.mark.parametrize("guards_first", [False, True])
def test_ruin_after_the_last_step_is_undone_exactly(guards_first):
    three, ruin = guards(), AfterStep([80], shuffle)
    module = scene(80, *([*three, ruin] if guards_first else [ruin, *three]))
    assert_same_splats(module, clean := scene(80))
    assert psnr(module) == psnr(clean)
    assert summary(three[0]) == [(79, "divergence", "rolled_back")]
    assert not three[0].stopped


def test_a_ruined_scene_is_not_exported():
    exports = []
    keep = At(150, lambda _: exports.append(load_splats("a.ply")))
    grey = AfterStep([150], lambda splats: splats["sh0"].zero_())
    scene(170, grey, SplatExporter("a.ply", every_n_steps=50), keep, *guards())
    assert exports[0]["sh0"].abs().mean() > 0.3


def test_a_scene_that_drifts_ends_as_a_failure_near_its_best():
    three, drift = guards(), AfterStep(range(100, 301), lambda splats: splats["means"].add_(3e-3))
    assert psnr(scene(300, drift, *three)) > psnr(scene(300, drift)) + 4
    assert three[0].stopped
    assert three[0].counts["lowered_rate"]


def test_a_drift_is_noticed_though_every_snapshot_follows_a_refinement():
    three, drift = guards(), AfterStep(range(30, 141), lambda splats: splats["means"].add_(3e-3))
    fit(140, drift, DensificationScheduler(interval=10, stop=0.9), *three)
    assert three[0].counts["rolled_back"]


def test_a_rate_that_is_too_high_from_the_start_is_lowered():
    three, rates = guards(), {"means": 0.2}
    # Such runs are chaotic: the gain is 2.8 to 4.2 dB, by the seed and the processor's rounding.
    assert psnr(scene(200, *three, lr=rates)) > psnr(scene(200, lr=rates)) + 2
    assert three[0].counts["lowered_rate"]


def test_the_command_fails_and_says_so_in_its_metrics():
    arguments = ["train", "data.downscale=8", "trainer.max_steps=60"]
    main([*arguments, "out_dir=good"])
    with pytest.raises(SystemExit, match="as a failure"):
        main([*arguments, "out_dir=bad", "model.lr={means:0.3}"])
    good, bad = (json.loads(Path(name, "metrics.json").read_text()) for name in ("good", "bad"))
    assert good["failed"] is None
    assert "undone" in bad["failed"]


def test_a_scrambled_tensor_that_hardly_shows_is_reported_and_a_clamp_is_not():
    three, clamp = guards(), AfterStep(range(100), lambda splats: splats["scales"].clamp_(max=-2))
    scramble = AfterStep([50], lambda splats: splats["quats"].copy_(splats["quats"].flip(0)))
    scene(100, clamp, scramble, *three)
    assert summary(three[0])[0] == (50, "overwritten")
    assert {i.origin.name for i in three[0].incidents if i.kind == "overwritten"} == {
        "splats.quats"
    }


def test_a_module_may_give_up_score_for_a_loss_of_its_own():
    class Stylised(SplatModule):
        def compute_loss(self, render, batch):
            return super().compute_loss(render, batch | {"image": 1 - batch["image"].flip(-1)})

    three = guards()
    stylised = fit(120, *three, module=Stylised(default_callbacks=False))
    assert psnr(stylised) < psnr(scene(1)) - 4
    assert not three[0].incidents


def test_a_ruined_scene_has_failed_also_with_no_snapshot_to_go_back_to():
    three = guards(snapshots="off")
    scene(200, AfterStep(range(120, 201), lambda splats: splats["means"].add_(4e-3)), *three)
    assert three[0].stopped


@pytest.mark.parametrize(("step", "fails"), [(80, False), (195, True)])
def test_an_opacity_reset_is_never_undone_but_may_come_too_late(step, fails):
    three, reset = guards(), AfterStep([step], lambda splats: splats["opacities"].clamp_(max=-2))
    assert_same_splats(scene(200, reset, *three), scene(200, reset))
    assert three[0].stopped == fails


def test_a_leap_in_a_scenes_rate_that_ruins_it_slowly_is_put_back():
    def leap(module):
        for group in module.trainer.optimizers[0].param_groups:
            group["lr"] *= 300 if group["name"] == "opacities" else 1

    three = guards()
    assert psnr(scene(100, At(range(2, 100), leap), *three)) > psnr(scene(100)) - 2
    assert three[0].incidents[0].origin.kind == "learning_rate"
    assert three[0].counts["lowered_rate"] == 1


@pytest.mark.parametrize(("shrinkage", "is_undone"), [(0.3, False), (3, True)])
def test_a_refinement_has_time_to_settle_unless_it_ruins_the_scene(shrinkage, is_undone):
    class Rough(AdaptiveRule):
        def refine(self, *arguments):
            refinement = super().refine(*arguments)
            refinement.edit.values["scales"].sub_(shrinkage)
            return refinement

    def run(*callbacks):
        end = At(160, lambda module: setattr(module.trainer, "should_stop", True))
        scheduler = DensificationScheduler(Rough(threshold=0), start=100, stop=100, interval=100)
        return scene(2000, scheduler, end, *callbacks, lr={"scales": 1e-3})

    three = guards()
    module = run(*three)
    assert bool(three[0].counts["rolled_back"]) == is_undone
    if not is_undone:
        assert_same_splats(module, run())
