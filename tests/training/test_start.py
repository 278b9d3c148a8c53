"""Where training starts when a capture has no points."""

from dataclasses import replace

import pytest
import torch
from support.training import fit

from lightsplat import SceneDataModule
from lightsplat.data.pixels import Pixels
from lightsplat.gaussians.initial import starting_points


def without_points(scene, **changes):
    return replace(scene, points=scene.points[:0], colors=scene.colors[:0], **changes)


def guessed(scene, at_random=False):
    frame, generator = scene.normalised_frame(), torch.Generator().manual_seed(0)
    options = {"at_random": at_random, "random_count": 2000, "max_count": None}
    points, colors = starting_points(scene, scene.views, frame, generator=generator, **options)
    return points, colors, frame


def test_matched_points_lie_nearer_to_the_surfaces_than_random_ones():
    scene = SceneDataModule().scene

    def distance(at_random):
        points, _, frame = guessed(without_points(scene), at_random)
        return torch.cdist(points.double(), frame.points_to_training(scene.points)).amin(1).median()

    assert distance(at_random=False) < distance(at_random=True) / 2


@pytest.mark.parametrize("views", [1, 2, 5])
@pytest.mark.parametrize("shape", [(36, 48), (11, 700)])
def test_photos_with_nothing_to_match_still_give_a_start(views, shape):
    data, grey = SceneDataModule(holdout_every=0), torch.full((*shape, 3), 128, dtype=torch.uint8)
    plain = [replace(view, photo=Pixels(grey)) for view in data.scene.views[:views]]
    data.scene = without_points(data.scene, views=plain)
    points, _, _ = guessed(data.scene)
    assert len(points.unique(dim=0)) == 2000
    assert all(tensor.isfinite().all() for tensor in fit(2, data=data).splats.values())
