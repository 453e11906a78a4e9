"""Find the distinct patches in a batch of images, layer by layer.

Equal patches give equal outputs, so a convolution needs only the distinct ones. Images are grid
into tiles, and equal tiles get one number. A patch is then a small window of those numbers, and
equal windows get one number in turn, and so on up. Whole keys are compared: a hash only finds
where to look, so the result is exact.
"""

from dataclasses import dataclass

import numpy as np

from ddqn.jit import kernel


@dataclass(frozen=True)
class PatchGrid:
    """Windows on a grid: the element at `origins[place] + offsets[k]` of frame `frames[k]`."""

    origins: np.ndarray
    offsets: np.ndarray
    frames: np.ndarray
    shape: tuple[int, int]  # the grid of places

    @classmethod
    def of(cls, layout: np.ndarray, size: int, stride: int) -> PatchGrid:
        """`layout` is (channels, height, width), and says where each element is in memory."""
        height, width = ((side - size) // stride + 1 for side in layout.shape[1:])
        origins = layout[0, : height * stride : stride, : width * stride : stride].ravel()
        offsets = layout[:, :size, :size].ravel()
        return cls(_unsigned(origins), _unsigned(offsets), _unsigned(offsets * 0), (height, width))

    def in_memory_order(self, frame_size: int, group: int) -> PatchGrid:
        """The same grid for stacked frames, reading `group` neighbouring elements as one."""
        offsets = np.sort(self.offsets)[::group]
        within, frames = offsets % frame_size // group, offsets // frame_size
        return PatchGrid(self.origins // group, _unsigned(within), _unsigned(frames), self.shape)

    def comes_in_groups(self, group: int) -> bool:
        offsets = np.sort(self.offsets)
        starts = offsets[::group] // group * group
        in_runs = np.array_equal(offsets, (starts[:, None] + np.arange(group)).ravel())
        return in_runs and not (self.origins % group).any()


def _unsigned(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array, np.uint64)  # Numba then skips its test for negative indices


def table_size(count: int) -> int:
    return 2 << (count - 1).bit_length()


@kernel
def number(
    data: np.ndarray,
    index: np.ndarray,
    grid: tuple,
    keys: np.ndarray,
    numbers: np.ndarray,
    table: np.ndarray,
) -> int:
    """Fill `keys` with the distinct windows and `numbers` (batch, places) with each one's key.

    Image b consists of the rows index[b] of `data`. Returns how many keys there are.
    """
    origins, offsets, frames = grid
    flat, width = data.ravel(), len(offsets)
    starts, previous_starts = np.empty(width, np.uint64), np.empty(width, np.uint64)
    bits = 1
    while 1 << bits < 2 * len(index) * len(origins):
        bits += 1
    for slot in range(1 << bits):
        table[slot] = 0
    count = 0
    for b in range(len(index)):
        starts, previous_starts = previous_starts, starts
        for k in range(width):
            starts[k] = np.uint64(index[b, frames[k]] * data.shape[1]) + offsets[k]
        for place in range(len(origins)):
            origin = origins[place]
            if b:  # most of an image is as it was in the one before, which needs no look-up
                k = 0
                while k < width and flat[starts[k] + origin] == flat[previous_starts[k] + origin]:
                    k += 1
                if k == width:
                    numbers[b, place] = numbers[b - 1, place]
                    continue
            digest = np.uint64(0)
            for k in range(width):
                keys[count, k] = flat[starts[k] + origin]
                digest = (digest + np.uint64(keys[count, k])) * np.uint64(0x9E3779B97F4A7C15)
            slot = int(np.int64(digest >> np.uint64(64 - bits)))
            while True:  # the table holds key numbers plus 1, and 0 where it is empty
                if table[slot] == 0:
                    count += 1
                    table[slot] = count
                    break
                k, known = 0, table[slot] - 1
                while k < width and keys[known, k] == keys[count, k]:
                    k += 1
                if k == width:
                    break
                slot = (slot + 1) & ((1 << bits) - 1)
            numbers[b, place] = table[slot] - 1
    return count
