"""Photos on disk, of which as many stay in memory as a budget allows."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import torch

from lightsplat.data.lenses import Lens
from lightsplat.data.pixels import Header, Pixels, Size, check_whole, read_mask, read_photo

T = TypeVar("T")
U = TypeVar("U")

_MAX_THREADS = 16  # each holds a photo at its size on disk


@dataclass(eq=False)
class Photo:
    path: Path
    header: Header
    lens: Lens
    scaled: Size  # before it is undistorted
    upright: bool = False  # whether its EXIF orientation applies
    mask_path: Path | None = None
    mask_orientation: int = 1
    blank: bool = field(default=False, init=False)  # found to have no pixel that counts
    kept: Pixels | None = field(default=None, init=False, repr=False)

    @property
    def size(self) -> Size:
        return self.lens.pinhole(self.scaled)[1]

    @property
    def bytes_in_memory(self) -> int:
        width, height = self.size
        return width * height * (3 + self.header.transparent + (self.mask_path is not None))

    def load(self) -> Pixels:
        if self.kept is not None:
            return self.kept
        pixels = read_photo(self.path, self.scaled, self.upright)
        if self.mask_path is not None:
            pixels = pixels._replace(
                mask=read_mask(self.mask_path, self.scaled, self.mask_orientation)
            )
        return self.lens.undistort(pixels)

    def keep(self) -> None:
        self.kept = self.load()
        self.blank = self.kept.mask is not None and not self.kept.mask.any()

    def verify(self) -> None:
        """Meet now any error that `load` would."""
        if self.mask_path is None:
            check_whole(self.path)
        else:
            self.keep()
            self.kept = None


def preload(photos: Sequence[Photo], budget: float) -> int:
    """Keep the first photos that fit in `budget` bytes, and verify the rest. Returns their number.

    A fixed share suits shuffled passes, in which the most recently used is the least likely next.
    """
    jobs = []
    for photo in photos:
        budget -= photo.bytes_in_memory
        jobs.append(photo.keep if budget >= 0 else photo.verify)
    deque(in_parallel(lambda job: job(), jobs), maxlen=0)
    return sum(photo.kept is None for photo in photos)


def in_parallel(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map`, in threads that stay only a few items ahead."""
    threads = min(torch.get_num_threads(), _MAX_THREADS)
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
