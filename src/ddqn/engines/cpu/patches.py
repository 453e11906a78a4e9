"""Find the distinct patches in a batch of images, layer by layer.

Equal patches give equal outputs, so a convolution needs only the distinct ones. Images are cut
into tiles, and equal tiles get one number. A patch is then a small window of those numbers, and
equal windows get one number in turn, and so on up. Whole keys are compared: a hash only finds
where to look, so the result is exact.
"""

from dataclasses import dataclass

import numpy as np

from ddqn.engines.cpu.simd import load_word, store_word
from ddqn.jit import kernel

# Rows of a grid's `words`: which frame each is in and how far from the origin, where in the key
# it goes, and its factor in the hash. The last row is scratch.
FRAME, SOURCE, PLACE, FACTOR, START = range(5)


@dataclass(frozen=True)
class PatchGrid:
    """Windows on a grid: the elements at `origins[place] + offsets`."""

    origins: np.ndarray
    offsets: np.ndarray
    shape: tuple[int, int]  # the grid of places

    @classmethod
    def of(cls, layout: np.ndarray, size: int, stride: int) -> PatchGrid:
        """`layout` is (channels, height, width), and says where each element is in memory."""
        height, width = ((side - size) // stride + 1 for side in layout.shape[1:])
        origins = layout[0, : height * stride : stride, : width * stride : stride].ravel()
        return cls(origins, layout[:, :size, :size].ravel(), (height, width))

    def in_words(self, itemsize: int, frame_size: int, first_byte: int = 0) -> tuple:
        """As `number` takes it. A key is a window's elements in memory order, and each run of
        neighbours is read in the widest words that fit, the last of which may overlap."""
        frames, offsets = np.divmod(np.sort(self.offsets), frame_size)
        starts = np.flatnonzero(np.diff(offsets, prepend=-2) != 1)
        run = len(offsets) // len(starts) * itemsize
        word = _widest_word(run)
        within = np.minimum(np.arange(0, run, word.nbytes), run - word.nbytes)
        words = np.zeros((5, len(starts) * len(within)), np.uint64)
        words[FRAME] = frames[starts].repeat(len(within))
        words[SOURCE] = (offsets[starts, None] * itemsize + within).ravel()
        words[PLACE] = (starts[:, None] * itemsize + within).ravel()
        words[FACTOR] = np.random.default_rng(0).bit_generator.random_raw(words.shape[1]) | 1
        # Unsigned, so that Numba skips its test for negative indices.
        origins = (self.origins * itemsize + first_byte).astype(np.uint64)
        return origins, words, word, _widest_word(run * len(starts))


def _widest_word(size: int) -> np.unsignedinteger:
    return next(kind(0) for kind in (np.uint64, np.uint32, np.uint8) if kind().nbytes <= size)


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

    Image b consists of the rows index[b] of `data`, which holds bytes as `keys` does. Returns how
    many keys there are. `keys` needs one spare row.
    """
    origins, words, word, key_word = grid
    flat, flat_keys, width = data.ravel(), keys.ravel(), words.shape[1]
    key_size, step = keys.shape[1], np.iinfo(key_word).bits // 8
    changed = np.empty(data.shape[1], np.uint8)
    bits = 1
    while 1 << bits < 2 * len(index) * len(origins):
        bits += 1
    for slot in range(1 << bits):
        table[slot] = 0
    count = 0
    for b in range(len(index)):
        # Most of an image is as it was in the one before, which needs no look-up.
        for i in range(len(changed)):
            changed[i] = b == 0
        for frame in range(index.shape[1] if b else 0):
            now, before = data[index[b, frame]], data[index[b - 1, frame]]
            for i in range(len(changed)):
                changed[i] |= now[i] ^ before[i]
        for k in range(width):
            words[START, k] = (
                np.uint64(index[b, words[FRAME, k]] * data.shape[1]) + words[SOURCE, k]
            )
        for place in range(len(origins)):
            origin, differs = origins[place], np.uint64(0)
            for k in range(width // index.shape[1]):
                differs |= load_word(changed, words[SOURCE, k] + origin, word)
            if not differs:
                numbers[b, place] = numbers[b - 1, place]
                continue
            digest, new = np.uint64(0), np.uint64(count * key_size)
            for k in range(width):  # it is written as a new key, which stays only if it is one
                ours = load_word(flat, words[START, k] + origin, word)
                store_word(flat_keys, new + words[PLACE, k], ours, word)
                digest += ours * words[FACTOR, k]
            digest = (digest ^ digest >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
            slot = int(np.int64(digest >> np.uint64(64 - bits)))
            while differs and table[slot]:  # it holds key numbers plus 1, and 0 where it is empty
                known, differs = np.uint64((table[slot] - 1) * key_size), np.uint64(0)
                for k in range(0, key_size, step):
                    at = np.uint64(min(k, key_size - step))
                    ours = load_word(flat_keys, new + at, key_word)
                    differs |= ours ^ load_word(flat_keys, known + at, key_word)
                slot = (slot + (differs != 0)) & ((1 << bits) - 1)
            if differs:
                count += 1
                table[slot] = count
            numbers[b, place] = table[slot] - 1
    return count
