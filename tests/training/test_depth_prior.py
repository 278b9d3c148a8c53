"""The prior on the rendered depth."""

import pytest
import torch
from support.training import EachStep, fit

from lightsplat import SplatModule
from lightsplat.callbacks import AnomalyDetector
from lightsplat.training import depth_prior

SIDE, MIDDLE = 32, (0, 16, 16, 0)


def floor():
    """The depth of a plane that slopes away both ways."""
    ramp = torch.linspace(0, 1, SIDE, dtype=torch.float64)
    return 1 / (1 + ramp + 2 * ramp[:, None])[None, ..., None]


def with_a_floater():
    depth = floor()
    depth[MIDDLE] /= 2
    return depth


def gradient(depth, alpha=None, image=None, photometric=0.1):
    depth = depth.clone().requires_grad_()
    alpha = torch.ones_like(depth) if alpha is None else alpha
    image = depth.new_zeros(*depth.shape[:3], 3) if image is None else image
    value = depth_prior.penalty(depth, alpha, image, torch.tensor(photometric))
    assert value == 0
    return torch.autograd.grad(value, depth)[0]


def test_a_floater_is_pushed_back_and_a_plane_is_not_bent():
    plain = gradient(torch.ones(1, SIDE, SIDE, 1))
    assert len(plain.unique()) == 1
    assert gradient(with_a_floater())[MIDDLE] < 100 * plain[MIDDLE] < 0


def test_an_edge_in_the_photo_allows_one_in_depth():
    image = torch.zeros(1, SIDE, SIDE, 3)
    image[MIDDLE[:3]] = 1
    assert gradient(with_a_floater(), image=image)[MIDDLE] > gradient(with_a_floater())[MIDDLE] / 50


def test_it_follows_the_photometric_loss_and_not_the_unit_of_length():
    depth = with_a_floater()
    usual = gradient(depth)[MIDDLE]
    assert gradient(depth, photometric=0.01)[MIDDLE] == pytest.approx(usual / 10)
    assert gradient(depth * 8)[MIDDLE] == pytest.approx(usual / 8)


def test_a_silhouette_is_no_edge_in_depth():
    depth = torch.ones(1, SIDE, SIDE, 1)
    depth[:, :10] = 0
    found = gradient(depth, alpha=depth)
    assert not found[:, :10].any()
    assert len(found[:, 10:].unique()) == 1


@pytest.mark.parametrize("size", [(1, 1), (2, 700), (300, 200)])
@pytest.mark.parametrize("alpha", [0.0, 1e-9, 1.0])
def test_any_render_has_a_finite_gradient(size, alpha):
    depth = torch.zeros(2, *size, 1)
    assert gradient(depth, alpha=depth + alpha).isfinite().all()


def test_it_acts_in_the_fifth_step_and_leaves_the_reported_loss_alone():
    def history(**options):
        means = EachStep(lambda module, _: module.splats["means"].clone())
        module = fit(5, means, module=SplatModule(default_callbacks=False, **options))
        return (
            means.values[-1],
            module.trainer.callback_metrics["train/loss"],
            module.splats["means"],
        )

    (before, loss, after), plain = history(), history(use_priors=False)
    assert torch.equal(before, plain[0])
    assert loss == plain[1]
    assert not torch.equal(after, plain[2])


def test_an_override_of_render_is_not_asked_for_depth():
    class OwnRender(SplatModule):
        def render(self, *view, **options):
            modes.add(options.get("render_mode", "RGB"))
            return super().render(*view, **options)

    modes = set()
    fit(6, module=OwnRender())
    assert modes == {"RGB"}


def test_it_does_not_hide_a_loss_with_no_graph():
    class Detached(SplatModule):
        def compute_loss(self, render, batch):
            loss = super().compute_loss(render, batch)
            return loss.detach() if self.global_step == depth_prior.INTERVAL - 1 else loss

    fit(6, guard := AnomalyDetector(), module=Detached())
    assert [incident.kind for incident in guard.incidents] == ["no_graph"]
