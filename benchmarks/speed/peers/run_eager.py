"""FedAvg as a plain PyTorch loop, with no framework."""

import copy
import random

import common
import torch
from common import case

model = common.build_model()
for _ in range(case.rounds):
    start = copy.deepcopy(model.state_dict())
    total = {name: torch.zeros_like(value, dtype=torch.float32) for name, value in start.items()}
    for client in random.sample(range(case.clients), case.per_round):
        model.load_state_dict(start)
        common.train_model(model, common.iterate_train_batches(client))
        for name, value in model.state_dict().items():
            total[name].add_(value, alpha=1 / case.per_round)
    model.load_state_dict(total)
    common.append_metrics(*common.evaluate_model(model, common.iterate_test_batches()))
