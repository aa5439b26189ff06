import pytest
import torch

from workloads.models.convmixer import convmixer
from workloads.models.resnet import resnet18, resnet18_gn
from workloads.models.scattering import scattering
from workloads.models.small import cnn, mlp
from workloads.source import Description

MNIST, CIFAR = (1, 28, 28), (3, 32, 32)


def create_description(shape):
    return Description(input_shape=shape, outputs=10, classes=tuple("0123456789"))


@pytest.mark.parametrize(
    "model, shape, count",
    [
        (mlp, MNIST, 785 * 128 + 129 * 64 + 65 * 10),
        (cnn, MNIST, 26 * 16 + 401 * 32 + 513 * 128 + 129 * 10),
        # ImageNet's ResNet-18, with a 3x3 stem for its 7x7, and 10 classes for its 1,000.
        (resnet18, CIFAR, 11_689_512 - (49 - 9) * 3 * 64 - 990 * 513),
        (resnet18_gn, CIFAR, 11_689_512 - (49 - 9) * 3 * 64 - 990 * 513),
        (convmixer, CIFAR, (13 + 2) * 256 + 8 * (26 + 2 + 257 + 2) * 256 + 257 * 10),
    ],
)
def test_parameter_counts(model, shape, count):
    assert sum(p.numel() for p in model(create_description(shape)).parameters()) == count


@pytest.mark.parametrize("model", [mlp, cnn, resnet18, resnet18_gn, convmixer])
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 17, 23)])
def test_each_model_takes_any_image_shape(model, shape):
    with torch.device("meta"):
        assert model(create_description(shape))(torch.zeros(2, *shape)).shape == (2, 10)


@pytest.mark.parametrize("model", [cnn, resnet18, convmixer])
def test_an_image_model_on_a_table_recommends_the_mlp(model):
    with pytest.raises(ValueError, match="use model=mlp"):
        model(create_description((12,)))


def test_a_scattering_band_responds_to_stripes_at_its_angle():
    description = Description(input_shape=(1, 27, 27), outputs=2, classes=("a", "b"))
    model, image = scattering(description), torch.zeros(1, 1, 27, 27)
    image[..., :13] = torch.cos(0.75 * torch.pi * torch.arange(13))
    image[..., 13:] = torch.cos(0.75 * torch.pi * torch.arange(27))[:, None]
    bands = model[0](image).view(17, 14, 14)
    left, right = bands[:, 7, 3], bands[:, 7, 10]
    assert left[1] > 0 > right[1] and right[5] > 0 > left[5]  # 0 and 90 degrees.
    assert model(image).shape == (1, 2)
