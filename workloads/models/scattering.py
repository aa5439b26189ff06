"""model=scattering: a linear classifier on fixed wavelet features.

Under DP-SGD, fixed features beat learnt ones (Tramèr and Boneh, arXiv 2011.11660). These are only
the first order of their scattering transform.
"""

import math

import torch
from torch import Tensor, nn

from workloads.models.small import get_image_shape
from workloads.source import Description

_KERNEL_SIZE, _ANGLE_COUNT, _SCALES = 7, 8, (1, 2)


def scattering(description: Description) -> nn.Module:
    channels, *sides = get_image_shape(description, "scattering")
    band_count = channels * (_ANGLE_COUNT * len(_SCALES) + 1)
    feature_count = band_count * math.prod(-(-side // 2) for side in sides)
    return nn.Sequential(
        WaveletModulus(), nn.Flatten(), nn.Linear(feature_count, description.outputs)
    )


class WaveletModulus(nn.Module):
    """Each channel's local mean and Morlet moduli at half its size, standardised in each image."""

    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("filters", _create_filters(), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        responses = nn.functional.conv2d(
            images.flatten(0, 1)[:, None], self.filters, stride=2, padding=_KERNEL_SIZE // 2
        )
        real, imaginary = responses[:, 1:].chunk(2, dim=1)
        moduli = real.square().addcmul_(imaginary, imaginary).sqrt_()
        bands = torch.cat([responses[:, :1], moduli], dim=1)
        return nn.functional.layer_norm(bands, bands.shape[2:]).view(len(images), -1)


def _create_filters() -> Tensor:
    """Return a Gaussian, the real parts of the wavelets, and then their imaginary parts."""
    offsets = torch.arange(_KERNEL_SIZE) - _KERNEL_SIZE // 2
    y, x = torch.meshgrid(offsets, offsets, indexing="ij")
    wavelets = []
    for scale in _SCALES:
        for angle in (math.pi * index / _ANGLE_COUNT for index in range(_ANGLE_COUNT)):
            along = (x * math.cos(angle) + y * math.sin(angle)) / scale
            across = (y * math.cos(angle) - x * math.sin(angle)) / scale
            envelope = torch.exp(-(along**2 + (across / 2) ** 2) / (2 * 0.8**2))
            wave = torch.polar(envelope, 0.75 * math.pi * along)
            wavelets.append((wave - envelope * wave.sum() / envelope.sum()) / envelope.sum())
    gaussian, stacked = torch.exp(-(x**2 + y**2) / 2), torch.stack(wavelets)
    return torch.cat([gaussian[None] / gaussian.sum(), stacked.real, stacked.imag])[:, None]
