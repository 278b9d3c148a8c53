"""`DensificationScheduler` in whole runs of `SplatModule`."""

import dataclasses
import math

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from support.captures import moved, write_capture
from support.scoring import score_file
from support.training import EachStep, assert_same_splats, count, fit, psnr, small_data

from lightsplat import SceneDataModule, SplatModule
from lightsplat.callbacks import DensificationScheduler, SplatExporter
from lightsplat.densification import schedule
from lightsplat.errors import InputError, LightsplatWarning

both_rules = pytest.mark.parametrize("rule", ["adaptive", "mcmc"])
FROZEN = dict.fromkeys(["means", "quats", "scales", "opacities", "sh0", "shN"], 0.0)


def counter():
    return EachStep(lambda module, batch: count(module))


@both_rules
def test_densifying_beats_not_densifying(rule):
    plain = fit(400, module=SplatModule(default_callbacks=False), data=small_data(100))
    grown = fit(400, DensificationScheduler(rule), data=small_data(100))
    assert count(plain) == 100 < count(grown)
    assert psnr(grown) > psnr(plain) + 0.3


def test_refinements_fall_on_the_steps_asked_for():
    counts = counter()
    fit(30, counts, DensificationScheduler("mcmc", start=7, stop=20, interval=4))
    changes = [i for i in range(1, 30) if counts.values[i] != counts.values[i - 1]]
    assert changes == [8, 12, 16, 20]


def test_an_opacity_reset_lowers_opacities_and_clears_their_moments():
    def state(module, batch):
        logits = module.splats["opacities"]
        moments = module.trainer.optimizers[0].state.get(logits, {"exp_avg": logits})["exp_avg"]
        return float(logits.sigmoid().max()), bool(moments.any())

    states, scheduler = (
        EachStep(state),
        DensificationScheduler(interval=10, opacity_reset_interval=6),
    )
    fit(20, states, scheduler)
    assert states.values[5][0] > 0.1
    assert states.values[6] == (pytest.approx(0.01), False)
    assert scheduler.counts["opacity_resets"] == 1


@both_rules
def test_the_cap_holds_under_a_loss_a_thousand_times_too_large(rule):
    class Loud(SplatModule):
        def compute_loss(self, render, batch):
            return 1000 * super().compute_loss(render, batch)

    counts = counter()
    fit(80, counts, DensificationScheduler(rule, max_gaussians=600, interval=4), module=Loud())
    assert max(counts.values) == 600
    assert 400 < counts.values[24] <= 500


def test_the_default_cap_follows_the_devices_memory(monkeypatch):
    monkeypatch.setattr(schedule, "total_memory", lambda device: 2 * 2**20)
    assert 400 < count(fit(60)) < 500


def test_a_loss_scaler_changes_nothing():
    scaler = torch.amp.GradScaler("cpu", growth_interval=7)
    scaled = fit(40, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    assert scaler.get_scale() > 2**16
    assert count(scaled) > 400
    assert_same_splats(scaled, fit(40))


def test_accumulation_gives_the_same_growth_from_the_same_views():
    def grown(accumulate):
        steps = 12 // accumulate
        scheduler = DensificationScheduler(start=steps, stop=steps, interval=steps)
        module = SplatModule(lr=FROZEN, sh_degree=0, use_priors=False)
        return count(fit(steps + 1, scheduler, module=module, accumulate_grad_batches=accumulate))

    assert 400 < grown(1) == grown(4) < 800


def spoiled(change):
    data = small_data()
    points = change(data.scene.points.clone(), data.scene)
    data.scene = dataclasses.replace(
        data.scene, points=points, colors=data.scene.colors[: len(points)]
    )
    return data


def first_splats(data, cap):
    start = EachStep(lambda module, batch: {k: v.clone() for k, v in module.splats.items()})
    fit(1, start, DensificationScheduler(max_gaussians=cap), data=data)
    assert all(tensor.isfinite().all() for tensor in start.values[0].values())
    assert start.values[0]["scales"].min() > math.log(1e-3)
    return start.values[0]


def test_coincident_points_get_ordinary_scales():
    data = spoiled(lambda points, _: points.index_put((torch.arange(4),), points[0].clone()))
    assert len(first_splats(data, 1000)["means"]) == 400


@pytest.mark.parametrize("points", [0, 4])
def test_too_few_distinct_points_give_a_guessed_start(points, caplog):
    data = spoiled(lambda p, _: p[:1].repeat(points, 1))
    assert len(first_splats(data, 1000)["means"]) == 1000
    assert "guessed" in caplog.text


def test_nan_points_and_points_at_a_camera_are_left_out():
    def spoil(points, scene):
        points[0, 1], points[1:4] = math.nan, scene.camera_positions()[:3]
        return points

    with pytest.warns(LightsplatWarning, match="Left out 4 of"):
        assert len(first_splats(spoiled(spoil), 1000)["means"]) == 396


def test_ten_times_too_many_points_are_thinned_to_the_cap():
    thinned, whole = first_splats(small_data(2000), 200), first_splats(small_data(2000), 2000)
    assert len(thinned["means"]) == 200
    assert thinned["scales"].median() > whole["scales"].median() + 0.5


@both_rules
def test_a_scene_too_faint_to_draw_recovers(rule):
    class Faint(SplatModule):
        def initial_splats(self, points, colors):
            splats = super().initial_splats(points, colors)
            return splats | {"opacities": torch.full((len(points),), -6.0)}

    with pytest.warns(LightsplatWarning) as caught:
        module = fit(150, DensificationScheduler(rule), module=Faint())
    assert any("have an opacity under" in str(warning.message) for warning in caught)
    assert psnr(module) > 15  # a black image scores 8


def test_a_nan_row_is_counted_by_the_renderer_then_removed():
    def spoil(module, batch):
        if module.global_step == 6:
            module.splats["scales"][3] = math.nan

    scheduler = DensificationScheduler(interval=10)
    with pytest.warns(LightsplatWarning) as caught:
        module = fit(20, EachStep(spoil), scheduler, module=SplatModule(default_callbacks=False))
    assert any("culled a bad Gaussian 4 times" in str(warning.message) for warning in caught)
    assert module.trainer.callback_metrics["train/bad_rows_culled"] == 4
    assert scheduler.counts["broken"] == 1
    assert all(tensor.isfinite().all() for tensor in module.splats.values())


@both_rules
@pytest.mark.filterwarnings("ignore:.*stored about the origin")
def test_units_and_origin_do_not_change_the_quality(tmp_path, rule):
    scores, inputs = [], []
    for i, (scale, shift) in enumerate([(1, 0), (1e-3, 0), (2000, 0), (1, 5e6)]):
        capture = write_capture(tmp_path / str(i), moved(small_data().scene, scale, shift))
        data = SceneDataModule(capture)
        scores.append(psnr(fit(150, DensificationScheduler(rule), SplatExporter(), data=data)))
        assert score_file("splat.ply", data.held_out_views) == pytest.approx(scores[-1], abs=0.01)
        viewmats = torch.cat([batch["viewmat"] for batch in data.val_dataloader()])
        inputs.append((viewmats, data.frame.points_to_training(data.scene.points)))
    torch.testing.assert_close(inputs[1:], inputs[:1] * 3, atol=1e-6, rtol=0)
    assert min(scores) > 18
    # In so short a run, a rounding difference changes the score as much as a seed does: about 1 dB.
    assert max(scores) - min(scores) < 1.3


@pytest.mark.parametrize(
    "options",
    [{"rule": "default"}, {"max_gaussians": 0}, {"start": 500.0}, {"start": 0.9}, {"interval": 0}],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(InputError, match=f"`{next(iter(options))}`"):
        DensificationScheduler(**options)


def test_detail_adds_gaussians_only_where_many_photos_agree():
    class NearlyRight(SplatModule):
        def compute_loss(self, render, batch):
            return super().compute_loss(render, batch) / 10

    def grown(detail, photos):
        data = small_data()
        views = [dataclasses.replace(data.scene.views[i % 8], name=f"{i}") for i in range(photos)]
        data.scene = dataclasses.replace(data.scene, views=views)
        scheduler = DensificationScheduler(start=8, stop=8, interval=8, detail=detail)
        return count(fit(9, scheduler, module=NearlyRight(), data=data))

    assert grown(2, photos=100) > grown(1, photos=100)
    assert 400 < grown(2, photos=16) == grown(1, photos=16) < 800
    with pytest.raises(InputError, match="detail"):
        DensificationScheduler(detail=4)
