"""What holds a scene where its photos say little, and how growth follows their number."""

import math
from dataclasses import replace

import pytest
import torch
from support.room import room
from support.training import fit, small_data

from lightsplat import SplatModule
from lightsplat.data.scene import Frame
from lightsplat.densification import AdaptiveRule, ScreenGradients
from lightsplat.densification.rule import Situation
from lightsplat.gaussians.initial import splats_from_points
from lightsplat.training.priors import Priors

RATES = {"scales": 0.005, "opacities": 0.05}


def splats_at(*places):
    points = torch.tensor(places, dtype=torch.float32)
    return splats_from_points(points, torch.ones_like(points), 0)


def priors(photos):
    return Priors(room(photos).views, Frame(), 1, torch.zeros(()))


def test_a_size_is_bounded_by_the_distance_but_a_fault_is_not_hidden():
    splats = splats_at(*[(-1.2, 0, z) for z in (-1, -10, -1, -1)])
    splats["scales"][:] = torch.tensor([0.0, 0, 30, math.nan])[:, None]
    priors(2).apply(splats, RATES)
    expected = torch.tensor([math.log(0.3), 0, 30, math.nan])
    torch.testing.assert_close(splats["scales"][:, 0], expected, equal_nan=True)


def test_on_a_gpu_many_gaussians_take_no_more_launches_than_few(card):
    def launches(count):
        splats = {name: row.cuda() for name, row in splats_at((0, 0, 1)).items()}
        splats = {name: row.repeat_interleave(count, 0) for name, row in splats.items()}
        on_device = Priors(room(2).views, Frame(), 1, splats["means"])
        card.reset()
        on_device.apply(splats, RATES)
        return len(card.launches)

    assert 0 < launches(100_000) == launches(100)


@pytest.mark.parametrize(("turn", "distance"), [(1, 1.0), (-1, math.hypot(1, 1))])
def test_the_bound_holds_between_two_cameras_unless_they_face_each_other(turn, distance):
    views = []
    for view, x, sign in zip(room(2).views, (-1, 1), (1, turn), strict=True):
        viewmat = torch.diag(view.viewmat.new_tensor([sign, 1, sign, 1]))
        viewmat[0, 3] = -sign * x
        views.append(replace(view, viewmat=viewmat))
    splats = splats_at((0, 1, 0))
    splats["scales"][:] = 0
    Priors(views, Frame(), 1, torch.zeros(())).apply(splats, RATES)
    assert splats["scales"].exp().max() == pytest.approx(0.3 * distance)


@pytest.mark.parametrize(("photos", "votes"), [(2, 0.2), (20, 0.7), (40, 0.7)])
def test_a_pass_fades_less_than_one_photo_can_make_up(photos, votes):
    splats = splats_at((0, 0, 1), (0, 0, 20), (0, 0, 2))
    splats["opacities"][:] = torch.tensor([1.0, 1, -7])
    (own := priors(photos)).apply(splats, RATES)
    fall = votes * RATES["opacities"] * own.interval / photos
    torch.testing.assert_close(splats["opacities"], torch.tensor([1 - fall, 1, -7]))


def test_the_backdrop_stays_closed_but_a_far_detail_or_a_fault_is_left():
    splats = splats_at((0, 0, 26), (0, 0, 20), (0, 26, 0), (26, 0, 0))
    splats["scales"][:] = torch.tensor([0.7, 0.7, 0.01, 0.7]).log()[:, None]
    splats["opacities"][:] = torch.tensor([0.0, 0, 0, -100])
    priors(2).apply(splats, RATES)
    torch.testing.assert_close(splats["scales"][:, 0].exp(), torch.tensor([1.3, 0.7, 0.01, 0.7]))
    torch.testing.assert_close(splats["opacities"].sigmoid(), torch.tensor([0.8, 0.5, 0.5, 0]))


def test_what_is_not_trained_stays():
    def opacities(**options):
        return fit(45, module=SplatModule(default_callbacks=False, **options)).splats["opacities"]

    assert len(opacities(lr={"opacities": 0}).unique()) == 1
    assert opacities().mean() < opacities(use_priors=False).mean()


def with_an_unseen_point(**options):
    data = small_data(**options)
    unseen = data.scene.points.new_tensor([[0, -40, 0]])
    data.scene = replace(data.scene, points=torch.cat([unseen, data.scene.points[1:]]))
    return data


def test_accumulated_batches_fade_a_step_once():
    def unseen_logit(size, **options):
        module, data = SplatModule(default_callbacks=False), with_an_unseen_point(batch_size=size)
        return fit(25, module=module, data=data, **options).splats["opacities"][0].item()

    assert unseen_logit(1, accumulate_grad_batches=2) == unseen_logit(2) < -2.21


def test_fine_tuning_on_other_photos_fades_nothing():
    module, other = (
        fit(1, module=SplatModule(default_callbacks=False), data=with_an_unseen_point()),
        small_data(),
    )
    other.scene = replace(other.scene, views=other.scene.views[:20])
    before = module.splats["opacities"][0].item()
    assert fit(45, module=module, data=other).splats["opacities"][0].item() == before


def test_many_photos_grow_a_gaussian_and_one_does_not():
    splats = splats_at(*[(x, 0, 1) for x in range(4)])
    gradients, photos = ScreenGradients(), torch.tensor([1.0, 10, 10, 80])
    gradients.rows = {"sum": photos * torch.tensor([4e-4, 4e-4, 1e-4, 1e-4]), "views": photos}

    def grown(rule, passes):
        situation = Situation(100, 1.0, 0.5, False, torch.Generator(), passes=passes)
        edit = rule.refine(splats, gradients, situation).edit
        return edit.source[edit.fresh].unique().tolist()

    assert grown(AdaptiveRule(), passes=1.0) == [1, 3]
    assert grown(AdaptiveRule(), passes=None) == grown(AdaptiveRule(2e-4), passes=1.0) == [0, 1]
