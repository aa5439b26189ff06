"""`compression=twoway`: the upload, the download and a strategy's extra vector, all compressed."""

from dataclasses import dataclass, replace

from compression.controller import NoiseLimits, SketchNoiseLimits
from compression.dithered import DitheredModel
from compression.lowrank import LowRankRotation
from compression.scheme import Scheme
from compression.sketch import SharedSketch


@dataclass(frozen=True, kw_only=True)
class _TunedScheme(Scheme):
    upload: LowRankRotation | SharedSketch
    coarseness: float

    def for_masked_uploads(self) -> Scheme:
        variance = self.coarseness**2
        limits = SketchNoiseLimits(
            weight_limit=2.8 * self.coarseness,
            response_limit=0.22 * variance,
            upload_limit=0.23 * variance,
        )
        upload = SharedSketch(tolerances=0.2 * variance, max_relative_variance=64)
        return replace(self, upload=upload, error_feedback=False, sync=DitheredModel(limits))

    def for_clients_that_remember(self) -> Scheme:
        # Their memory feeds back all of the error, which needs a variance below the signal's.
        upload = replace(self.upload, max_relative_variance=0.5)
        return replace(self, upload=upload, error_feedback=False)


def twoway(*, coarseness: float = 1.0) -> Scheme:
    """`coarseness` scales every step: more sends fewer bytes and adds more noise."""
    if not 0.01 <= coarseness <= 100:
        raise ValueError(f"coarseness={coarseness} must be from 0.01 to 100; the default is 1")
    variance = coarseness**2
    limits = NoiseLimits(
        weight_limit=4.5 * coarseness, response_limit=0.14 * variance, upload_limit=0.15 * variance
    )
    return _TunedScheme(
        upload=LowRankRotation(tolerances=variance, max_relative_variance=128),
        coarseness=coarseness,
        error_feedback=True,
        sync=DitheredModel(limits),
        guide=LowRankRotation(tolerances=200 * variance, max_relative_variance=128),
    )
