"""Selecting each step's sequences. They depend only on the step number, so a checkpoint needs no data loader state."""

import hashlib
import math
import random
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from .settings import Settings
from .token_files import TokenFile

MAX_VALIDATION_SEQUENCES = 128


class Batches:
    """Splits the arrays into non-overlapping sequences of `settings.length + 1` tokens."""

    def __init__(self, arrays: Sequence[TokenFile | np.ndarray], settings: Settings) -> None:
        self._arrays, self._settings, self._sequence_length = arrays, settings, settings.length + 1
        self._starts = [0, *accumulate(len(array) // self._sequence_length for array in arrays)]
        self._sequence_count = self._starts[-1]
        self._validation_count = max(
            1, min(MAX_VALIDATION_SEQUENCES, self._sequence_count // 50, self._sequence_count - settings.batch)
        )

    def get_validation_batch(self) -> torch.Tensor:
        """Return the held-out sequences, which do not depend on the seed."""
        return self._read_sequences(list(range(self._validation_count)))

    def get_training_batch(self, step: int, rank: int, world_size: int) -> torch.Tensor:
        """Return this rank's part of the batch of `step`. Each epoch has its own order."""
        batch, training_count = self._settings.batch, self._sequence_count - self._validation_count
        positions = [divmod(i, training_count) for i in range((step - 1) * batch + rank, step * batch, world_size)]
        permute = _shuffle_index if self._settings.shuffled else _stride_index
        return self._read_sequences(
            [
                self._validation_count + permute(i, training_count, f"{self._settings.seed} {epoch}")
                for epoch, i in positions
            ]
        )

    def _read_sequences(self, positions: list[int]) -> torch.Tensor:
        sequences = []
        for position in positions:
            index = _stride_index(position, self._sequence_count, "validation")
            array = bisect_right(self._starts, index) - 1
            start = (index - self._starts[array]) * self._sequence_length
            sequences.append(self._arrays[array][start : start + self._sequence_length].astype(np.int64))
        return torch.from_numpy(np.stack(sequences))


def _shuffle_index(index: int, count: int, key: str) -> int:
    """Map `index` through a pseudorandom permutation of `range(count)`: a Feistel network with cycle walking."""
    half_bits = (count.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << half_bits)
        for round_index in range(6):
            digest = hashlib.blake2b(f"{key} {round_index} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(digest) % (1 << half_bits)
        if (index := left << half_bits | right) < count:
            return index


def _stride_index(index: int, count: int, key: str) -> int:
    """Map `index` through an affine permutation of `range(count)`. Many consecutive indices may form clusters."""
    generator = random.Random(key)
    stride = int(count * generator.uniform(0.2, 0.8))
    while math.gcd(stride, count) != 1:
        stride += 1
    return (index * stride + generator.randrange(count)) % count
