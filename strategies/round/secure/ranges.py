"""The server's choice of each segment's step and bits, from the sizes of earlier sums.

Only the sum has to fit. If it doesn't, the same cohort sends its updates again, in a range that
the first sum's bounds guarantee.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from compression.codec import Segment
from compression.scales import truncate_to_scales
from strategies.round.secure.fixed_point import OpenedSum, Quantization

_EXACT_BITS, _BUFFER_BITS = 32, 64
# The magnitudes of fewer values vary too much between rounds to predict their sum's.
_MIN_PREDICTED_SIZE = 256
# A range is this many times the predicted bound: for a small segment, and for an exact one.
_BOUND_HEADROOM, _EXACT_HEADROOM = 4, 16
# A sum is requested again if its bound is this many times smaller than predicted.
_MAX_OVERESTIMATE = 16
# A checksum has fewer useful bits as a wrap grows, so beyond this it isn't relied on.
_MAX_CHECKED_OVERFLOW = 2.0**16
_MEAN_GAIN, _DEVIATION_GAIN, _INITIAL_DEVIATION = 0.3, 0.1, 0.25
# The predicted range, in mean absolute deviations of the peak's logarithm.
_DEVIATION_COUNT = 3.0


class RangePredictor:
    """Its statistics are logarithms of a magnitude times the root of the segment's size.

    That product doesn't change with a sketch's size. It is -inf until a segment has been nonzero.
    """

    def __init__(
        self,
        state: Mapping[str, Tensor],
        segments: Sequence[Segment],
        buffer_count: int,
        client_count: int,
    ) -> None:
        """The last `buffer_count` of `segments` are buffers."""
        initial = np.repeat([[-np.inf], [-np.inf], [_INITIAL_DEVIATION]], len(segments), axis=1)
        statistics = state["ranges"].numpy() if state else initial
        self._log_bounds, self._log_peaks, self._deviations = statistics
        self._client_count = client_count
        sizes = np.array([max(segment.size, 1) for segment in segments])
        self._size_roots = np.sqrt(sizes)
        variances = np.array([segment.rounding_variance for segment in segments])
        self._is_exact = variances == 0
        self._is_predicted = ~self._is_exact & (sizes >= _MIN_PREDICTED_SIZE)
        is_buffer = np.arange(len(segments)) >= len(segments) - buffer_count
        self._exact_bits = np.where(is_buffer, _BUFFER_BITS, _EXACT_BITS)
        # The steps from zero to the peak of Gaussian values, if rounding adds `variances`.
        peak_deviations = np.sqrt(2 * np.log(sizes + 1))
        self._peak_levels = peak_deviations * np.sqrt(
            client_count / (12 * np.where(self._is_exact, 1, variances))
        )

    def _predict_bounds(self) -> np.ndarray:
        bounds: np.ndarray = np.exp(self._log_bounds) / self._size_roots
        return bounds

    def predict_quantization(self) -> Quantization:
        headroom = np.where(self._is_exact, _EXACT_HEADROOM, _BOUND_HEADROOM)
        bounded = self.fit_quantization(self._predict_bounds(), headroom)
        # A wrap repeats the whole upload, so a small segment is worth a wider range.
        counts = _DEVIATION_COUNT + np.log(self._size_roots.max() / self._size_roots)
        margins = np.exp(counts * self._deviations)
        limits = margins * np.exp(self._log_peaks) / self._size_roots
        bit_counts = np.rint(np.log2(2 * margins * self._peak_levels)).clip(2, _EXACT_BITS)
        is_predicted = self._is_predicted & (limits > 0)
        return Quantization(
            np.where(is_predicted, bit_counts, bounded.bit_counts).astype(int).tolist(),
            np.where(
                is_predicted, truncate_to_scales(limits / 2 ** (bit_counts - 1)), bounded.steps
            ),
        )

    def fit_quantization(
        self, bounds: np.ndarray, headroom: np.ndarray | float = 1.0
    ) -> Quantization:
        """Return one in which no sum wraps if its bound is at most `headroom * bounds`."""
        # The sum of independent updates peaks at its bound over the root of their number.
        count = self._client_count
        levels = headroom * self._peak_levels * count**0.5
        lossy_bits = np.ceil(np.log2(2 * levels + 4 * count)).clip(max=_EXACT_BITS)
        bit_counts = np.where(self._is_exact, self._exact_bits, lossy_bits).astype(int)
        steps = 1.02 * headroom * np.maximum(bounds, 1e-30) / self._count_levels(bit_counts)
        # With a power of two, a sum of integer buffers is exact.
        steps = np.where(self._is_exact, 2 ** np.ceil(np.log2(steps)), steps)
        return Quantization((bit_counts * (bounds > 0)).tolist(), truncate_to_scales(steps))

    def _count_levels(self, bit_counts: np.ndarray) -> np.ndarray:
        """Return the largest magnitude, in steps, that can't wrap after each client's rounding."""
        levels: np.ndarray = 2.0 ** (np.minimum(bit_counts, 62) - 1) - self._client_count - 1
        return levels

    def is_usable(self, opened: OpenedSum, quantization: Quantization, *, is_fitted: bool) -> bool:
        """Return whether no value has wrapped, and the steps weren't far too coarse."""
        bit_counts = np.array(quantization.bit_counts)
        levels = np.where(
            self._is_exact, self._count_levels(bit_counts), _MAX_CHECKED_OVERFLOW * 2.0**bit_counts
        )
        is_bounded = opened.bounds <= levels * (bit_counts > 0) * quantization.steps
        is_precise = _MAX_OVERESTIMATE * opened.bounds >= self._predict_bounds()
        is_valid = (opened.bounds == 0) | (is_bounded & (is_precise | is_fitted))
        return opened.has_valid_checksum and bool(is_valid.all())

    def compute_next_state(
        self, opened: OpenedSum, quantization: Quantization
    ) -> dict[str, Tensor]:
        peaks = np.ones(len(opened.segments))
        for index in np.flatnonzero(~self._is_exact):
            peaks[index] = np.abs(opened.segments[index], dtype=float).max(initial=1)
        is_observed = opened.bounds > 0
        log_bounds = np.log(np.where(is_observed, opened.bounds, 1) * self._size_roots)
        log_peaks = np.log(peaks * quantization.steps * self._size_roots)
        errors = log_peaks - self._log_peaks
        # After a jump, as in the first round or at a new rate, the prediction starts again.
        is_jump = np.abs(errors) > 1.5
        errors = np.where(is_jump, 0, errors)
        previous = np.stack([self._log_bounds, self._log_peaks, self._deviations])
        deviations = self._deviations + _DEVIATION_GAIN * (np.abs(errors) - self._deviations)
        statistics = [log_bounds, log_peaks - (1 - _MEAN_GAIN) * errors, deviations]
        return {"ranges": torch.from_numpy(np.where(is_observed, statistics, previous))}
