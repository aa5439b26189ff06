"""The arithmetic in one run of each full-size preset:  python benchmarks/papers/cost.py"""

import torch
from torch.utils.flop_counter import FlopCounterMode

from conf.compose import compose
from conf.typed import create_builder

CASES = (
    "experiment=fedcams",
    "experiment=fedcams model=convmixer",
    "experiment=fedcm",
    "experiment=fedcm clients.total=500",
    "experiment=fedcm data=cifar100",
    "experiment=fedcm data=cifar100 clients.total=500",
)
# The backward pass computes two gradients, each at the cost of the forward pass.
PASSES_PER_STEP = 3


def main() -> None:
    print("| Run | Parameters | Images trained on | PFLOP |\n|---|---|---|---|")
    for case in CASES:
        settings = compose(case.split())
        build = create_builder(settings)
        source = build("data")
        description = source.describe({})
        model = build("model", description=description).eval()
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, *description.input_shape))
        fraction = settings.clients.per_round / settings.clients.total
        images = settings.rounds * settings.local.epochs * fraction * source.train_size
        flop_count = PASSES_PER_STEP * images * counter.get_total_flops()
        parameters = sum(parameter.numel() for parameter in model.parameters())
        print(f"| `{case}` | {parameters:,} | {images / 1e6:g} million | {flop_count / 1e15:.1f} |")


if __name__ == "__main__":
    main()
