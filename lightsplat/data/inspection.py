"""What is doubtful about a capture that can be read."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from lightsplat.data.captures.capture import Cloud, Shot
from lightsplat.data.lenses import Lens
from lightsplat.data.photos import Photo, in_parallel
from lightsplat.data.scene import require_scorable
from lightsplat.data.survey import Survey, listed, mismatch
from lightsplat.errors import InputError

_BAD_REPROJECTION = 0.003  # of the image's longer side: 2.4 pixels in 800
_BAD_COLOURS = 0.22
_FEW_PHOTOS = 8


def verify_files(found: Survey) -> None:
    """Adds an error for each photo or mask that cannot be decoded."""

    def problem(photo: Photo) -> str | None:
        try:
            photo.verify()
        except InputError as error:
            return str(error)
        return None

    found.errors += filter(None, in_parallel(problem, [photo for _, photo in found.photos]))


def unusable_split(found: Survey, holdout_every: int) -> Iterator[str]:
    training, held_out = found.scene().split(holdout_every)
    if found.photos and not training:
        yield "No photo is left to train on. Hold out fewer, or mend the masks."
    try:
        require_scorable(held_out or training)
    except InputError as error:
        yield str(error)


def reprojection_error(shot: Shot, lens: Lens, cloud: Cloud) -> float | None:
    """The median, in pixels of the model's camera. None if the model records no sightings."""
    if shot.sightings is None:
        return None
    points = cloud.points[shot.sightings.rows]
    finite = np.isfinite(points).all(-1) & np.isfinite(shot.sightings.pixels).all(-1)
    if not finite.any():
        return None
    pixels = lens.camera().img_from_cam(shot.in_camera(points[finite]))
    errors = np.linalg.norm(pixels - shot.sightings.pixels[finite], axis=-1)
    return float(np.median(np.where(np.isnan(errors), np.inf, errors)))  # NaN is behind the camera


def _sees_any(shot: Shot, photo: Photo, points: np.ndarray) -> bool:
    K, size = photo.lens.pinhole(photo.scaled)
    rays = shot.in_camera(points) @ K.T
    return bool(((rays[:, :2] > 0) & (rays[:, :2] < rays[:, 2:] * size)).all(-1).any())


def count_duplicates(points: np.ndarray) -> int:
    finite = points[np.isfinite(points).all(-1)]
    return len(finite) - len(np.unique(np.ascontiguousarray(finite + 0.0).view("V24")))


def doubts(found: Survey) -> Iterator[str]:
    photos = found.photos
    if 0 < len(photos) < _FEW_PHOTOS:
        yield f"{len(photos)} photos are too few for a good scene. Most take 50 or more."
    if blank := [shot.name for shot, photo in photos if photo.blank]:
        yield f"{len(blank)} masks hide everything, so their photos are left out: {listed(blank)}"
    poses = Counter(shot.viewmat.tobytes() for shot, _ in photos if shot.viewmat is not None)
    if twins := [
        s.name for s, _ in photos if s.viewmat is not None and poses[s.viewmat.tobytes()] > 1
    ]:
        yield f"{len(twins)} photos have exactly the pose of another: {listed(twins)}"
    yield from _doubts_about_points(found)


def _doubts_about_points(found: Survey) -> Iterator[str]:
    (points, colors), photos = found.cloud, found.photos
    finite = points[np.isfinite(points).all(-1)]
    if bad := len(points) - len(finite):
        yield f"{bad:,} points are not finite. Training leaves them out."
    if (repeats := count_duplicates(points)) > len(finite) / 4:  # COLMAP always leaves some
        yield f"{repeats:,} points are duplicates of others, so the start is thinner than it seems."
    if not len(finite) or not photos:
        return
    sample = found.cloud.sample(2000).points
    blind = [s.name for s, p in photos if not (_sees_any(s, p, sample) or _sees_any(s, p, finite))]
    if blind:
        yield (
            f"{len(blind)} cameras see none of the points, so their poses may be wrong or in other "
            f"coordinates: {listed(blind)}"
        )
    errors = [(s, p.lens, reprojection_error(s, p.lens, found.cloud)) for s, p in photos]
    if off := [
        f"{shot.name} ({error:.1f} px)"
        for shot, lens, error in errors
        if error is not None and error > _BAD_REPROJECTION * max(lens.width, lens.height)
    ]:
        yield (
            f"In {len(off)} photos the points reproject badly, which blurs the scene. Remove them "
            f"or reconstruct again: {listed(off)}"
        )
    unverified = all(error is None for *_, error in errors) and not (blind or found.errors)
    if unverified and np.ptp(colors) and mismatch(photos, found.cloud) > _BAD_COLOURS:
        yield "The points' colours do not match the photos. They may be in other coordinates."
