"""Vectors of integers modulo powers of two: their masks, their sums and their bytes.

A vector has a header of 128-bit integers, then segments that each have their own number of bits.
Each segment is packed from its lowest bit, and padded with zeros to a whole byte.
"""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from compression.codec import require_length
from compression.payload import Bytes

HEADER_BITS = 128
_HEADER_BYTES = HEADER_BITS // 8
# A chunk of a segment stays in the processor's cache while all masks are added to it.
_CHUNK_BYTES = 1 << 17
_ZEROS = memoryview(bytes(_CHUNK_BYTES))


def get_dtype(bit_count: int) -> np.dtype:
    """Return the smallest unsigned type with `bit_count` bits. Its sums wrap, as the ring's do."""
    return np.dtype(f"<u{next(size for size in (1, 2, 4, 8) if bit_count <= 8 * size)}")


class RingVector:
    def __init__(self, header_size: int, sizes: Sequence[int], bit_counts: Sequence[int]) -> None:
        """Create zeros. A segment of 0 bits has no values."""
        self.header, self._bit_counts = [0] * header_size, bit_counts
        self.segments = [
            np.zeros(size if bit_count else 0, get_dtype(bit_count))
            for size, bit_count in zip(sizes, bit_counts, strict=True)
        ]

    def add_masks(self, signed_keys: Iterable[tuple[int, bytes]]) -> Self:
        """Add the AES-CTR stream of each key, times its sign of 1 or -1."""
        streams = [
            (sign, Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor())
            for sign, key in signed_keys
        ]
        for sign, stream in streams:
            self._add_header(stream.update(bytes(_HEADER_BYTES * len(self.header))), sign)
        buffer = np.empty(_CHUNK_BYTES + 15, np.uint8)
        for segment in self.segments:
            chunk_size = _CHUNK_BYTES // segment.itemsize
            for start in range(0, len(segment), chunk_size):
                chunk = segment[start : start + chunk_size]
                mask, zeros = buffer[: chunk.nbytes].view(chunk.dtype), _ZEROS[: chunk.nbytes]
                for sign, stream in streams:
                    stream.update_into(zeros, buffer.data)
                    (np.add if sign > 0 else np.subtract)(chunk, mask, out=chunk)
        return self

    def _add_header(self, data: Bytes, sign: int) -> None:
        self.header = [
            value + sign * int.from_bytes(data[start : start + _HEADER_BYTES], "little")
            for value, start in zip(self.header, range(0, len(data), _HEADER_BYTES), strict=True)
        ]

    def serialize(self) -> bytes:
        parts: list[Bytes] = [
            (value % 2**HEADER_BITS).to_bytes(_HEADER_BYTES, "little") for value in self.header
        ]
        return b"".join([*parts, *map(_pack_integers, self.segments, self._bit_counts)])

    def add_serialized(self, data: Bytes) -> None:
        """Raises `WireError` before it changes anything."""
        pairs = list(zip(self.segments, self._bit_counts, strict=True))
        lengths = [(len(segment) * bit_count + 7) // 8 for segment, bit_count in pairs]
        offset = _HEADER_BYTES * len(self.header)
        require_length(data, offset + sum(lengths), "the masked update")
        self._add_header(data[:offset], 1)
        for (segment, bit_count), length in zip(pairs, lengths, strict=True):
            packed = np.frombuffer(data, np.uint8, length, offset)
            segment += _unpack_integers(packed, len(segment), bit_count)
            offset += length

    def get_signed_header(self) -> list[int]:
        half = 2 ** (HEADER_BITS - 1)
        return [(value + half) % (2 * half) - half for value in self.header]

    def get_signed_segment(self, index: int) -> np.ndarray:
        segment = self.segments[index]
        shift = 8 * segment.itemsize - self._bit_counts[index]
        signed = segment.view(f"<i{segment.itemsize}")
        return (signed << shift) >> shift if shift else signed


def _pack_integers(values: np.ndarray, bit_count: int) -> Bytes:
    rows = values.view(np.uint8).reshape(len(values), values.itemsize)
    if bit_count == 8 * values.itemsize:
        return rows.reshape(-1).data
    bits = np.unpackbits(rows, bitorder="little").reshape(len(values), 8 * values.itemsize)
    return np.packbits(bits[:, :bit_count], bitorder="little").data


def _unpack_integers(packed: np.ndarray, count: int, bit_count: int) -> np.ndarray:
    dtype = get_dtype(bit_count)
    if bit_count == 8 * dtype.itemsize:
        return packed.view(dtype)
    bits = np.zeros((count, 8 * dtype.itemsize), np.uint8)
    used_bits = np.unpackbits(packed, count=count * bit_count, bitorder="little")
    bits[:, :bit_count] = used_bits.reshape(count, bit_count)
    return np.packbits(bits, bitorder="little").view(dtype)
