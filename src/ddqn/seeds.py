"""Independent seeds for each use of chance, all from a run's one seed."""

import zlib

import numpy as np

LIMIT = 2**31  # the emulator takes a signed 32-bit seed


def derive(seed: int, purpose: str, *numbers: int) -> int:
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *numbers))
    return int(sequence.generate_state(1)[0]) % LIMIT
