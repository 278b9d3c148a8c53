"""The callbacks on modules that know nothing of `SplatModule`."""

import gsplat
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import fake_gsplat
from support.splat_modules import GsplatStyle, Theirs
from support.training import EachStep, assert_same_splats, count, fit

from lightsplat import load_splats
from lightsplat.callbacks import DensificationScheduler, SplatExporter
from lightsplat.errors import InputError, LightsplatWarning


class PlainBackward(GsplatStyle):
    def manual_backward(self, loss):
        loss.backward()


def run(module, steps, *callbacks, **options):
    # Lightning counts each of the five optimisers as a step.
    max_steps = steps if module.automatic_optimization else 5 * steps
    return fit(max_steps, *callbacks, module=module, limit_val_batches=0, **options)


@pytest.mark.parametrize("rule", ["adaptive", "mcmc"])
@pytest.mark.parametrize("kind", [GsplatStyle, PlainBackward])
def test_one_optimiser_for_each_tensor_trains_like_one_for_all(rule, kind):
    expected = run(Theirs(), 40, DensificationScheduler(rule))
    module = run(kind(), 40, DensificationScheduler(rule))
    assert count(module) == len(module.splats["label"]) > 150
    assert not module.splats["label"].requires_grad
    assert_same_splats(module, expected)


@pytest.mark.parametrize("absgrad", [False, True])
def test_packed_info_and_gsplats_own_give_the_same_growth(absgrad, monkeypatch):
    fake_gsplat.install(monkeypatch)
    modules = [
        Theirs(absgrad=absgrad),
        Theirs(absgrad=absgrad, packed=True),
        Theirs(gsplat.rasterization, absgrad=absgrad, packed=False),
    ]
    counts = {count(run(m, 5, DensificationScheduler(stop=4, interval=4))) for m in modules}
    assert len(counts) == 1
    assert counts.pop() > 150


@pytest.mark.parametrize("rule", ["adaptive", "mcmc"])
@pytest.mark.parametrize("unit", [2.0**-10, 2.0**11])
def test_their_units_do_not_change_the_growth(rule, unit):
    expected = run(Theirs(), 30, DensificationScheduler(rule))
    module = run(Theirs(unit=unit), 30, DensificationScheduler(rule))
    assert count(module) == pytest.approx(count(expected), rel=0.03)
    spreads = [m.splats["means"].std(0).norm().item() / m.unit for m in (module, expected)]
    assert spreads[0] == pytest.approx(spreads[1], rel=0.03)


@pytest.mark.parametrize("kind", [Theirs, GsplatStyle])
def test_their_module_resumes_after_growth(kind):
    every = 15 if kind is Theirs else 75
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=every, save_top_k=-1)
    expected = run(kind(), 40, DensificationScheduler(), saver, enable_checkpointing=True)
    resumed = run(kind(), 40, DensificationScheduler(), ckpt_path=f"step={every}.ckpt")
    assert_same_splats(resumed, expected)


def test_attribute_names_can_be_changed():
    class Renamed(Theirs):
        def __init__(self):
            super().__init__()
            self.scene = torch.nn.ModuleDict({"gaussians": self.splats})
            self.splats["sh0"] = torch.zeros(150, 1, 3)

        def loss(self, batch):
            loss = super().loss(batch)
            self.meta, self.render_info = self.render_info, None
            return loss

    scheduler = DensificationScheduler(splats_attr="scene.gaussians", info_attr="meta")
    module = run(Renamed(), 20, scheduler, SplatExporter(splats_attr="scene.gaussians"))
    assert len(load_splats("splat.ply")["means"]) == count(module) > 150
    with pytest.raises(InputError, match=r"no attribute `gaussians`.*`splats_attr`"):
        run(Theirs(), 5, DensificationScheduler(splats_attr="gaussians"))


def test_info_that_is_never_set_is_reported():
    class Forgetful(Theirs):
        def loss(self, batch):
            loss, self.render_info = super().loss(batch), None
            return loss

    with pytest.warns(LightsplatWarning, match="`render_info` is set"):
        run(Forgetful(), 20, DensificationScheduler())


def test_too_many_gaussians_at_the_start_are_thinned():
    counts = EachStep(lambda module, batch: count(module))
    with pytest.warns(LightsplatWarning, match="random 15 of the 150"):
        run(Theirs(), 20, counts, DensificationScheduler(max_gaussians=15))
    assert max(counts.values) == 15


def test_optimisers_that_the_trainer_does_not_hold_are_refused():
    class Private(GsplatStyle):
        def configure_optimizers(self):
            return torch.optim.Adam([torch.zeros(1, requires_grad=True)])

    with pytest.raises(InputError, match="hold none of the splats"):
        fit(5, DensificationScheduler(), module=Private())


def test_an_untrained_tensor_may_hold_infinities():
    module, scheduler = Theirs(), DensificationScheduler()
    module.splats["nearest"] = torch.nn.Parameter(torch.full((150,), torch.inf), False)
    assert count(fit(30, scheduler, module=module)) > 150
    assert not scheduler.counts["broken"]


def test_a_timetable_with_no_refinement_warns():
    with pytest.warns(LightsplatWarning, match="No refinement falls"):
        fit(100, DensificationScheduler(stop=1), module=Theirs())


def test_an_export_that_would_fail_does_so_before_training(tmp_path):
    module = Theirs()
    with pytest.raises(InputError, match="sh0"):
        fit(5, SplatExporter(), module=module)
    assert module.global_step == 0
    (tmp_path / "taken.ply").mkdir()
    with pytest.raises(InputError, match="Cannot write a file"):
        fit(5, SplatExporter("taken.ply"))
