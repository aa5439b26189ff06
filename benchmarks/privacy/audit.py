"""A lower bound on a run's epsilon from planted examples (Steinke et al., arXiv 2305.08846).

    python -m benchmarks.privacy.audit

Each canary has one input of its own, so its gradient moves weights that no other example moves. A
random half is planted, and the audit guesses which from the final model alone.
"""

import tempfile
from unittest.mock import patch

import torch
from scipy.stats import beta
from torch.utils.data import TensorDataset

import fedcams

EPSILON = 3
CONFIDENCE = 0.95
NOISE_FUNCTION = "client_app.training.private_model.draw_gaussian"


def compute_lower_bound(correct_count, guess_count):
    """Under epsilon-DP a guess is right with a probability of at most sigmoid(epsilon)."""
    accuracy = beta.ppf(1 - CONFIDENCE, correct_count, guess_count - correct_count + 1)
    return max(0.0, float(torch.tensor(accuracy).logit()))


def audit_run(output_directory, canary_count, *overrides):
    """Guess `planted` for the tenth with the highest scores, and `absent` for the lowest tenth."""
    is_planted = torch.rand(canary_count) < 0.5
    # The inputs are large, so every gradient is clipped. One more input holds the other class.
    inputs = 100 * torch.eye(canary_count + 1)
    labels = (torch.arange(canary_count + 1) == canary_count).long()
    rows = torch.cat([is_planted, torch.tensor([True])])
    model = torch.nn.Linear(canary_count + 1, 2, bias=False)
    torch.nn.init.zeros_(model.weight)
    result = fedcams.run_simulation(
        *(f"privacy.epsilon={EPSILON}", "data.classes=[0,1]", "local.lr=0.001", "threads=1"),
        *("device=cpu", "engine=inprocess", f"output={output_directory}", *overrides),
        model=model,
        clients=[TensorDataset(inputs[rows], labels[rows])],
        test=TensorDataset(inputs[-2:], labels[-2:]),
    )
    weight = result.model.module.weight
    ranked = is_planted[(weight[0] - weight[1])[:-1].argsort()]
    count = canary_count // 10
    correct_count = int((~ranked[:count]).sum() + ranked[-count:].sum())
    return compute_lower_bound(correct_count, 2 * count)


def remove_noise():
    return patch(NOISE_FUNCTION, lambda count, standard_deviation: torch.zeros(count))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        with_noise = audit_run(f"{directory}/private", 4000)
        with remove_noise():
            without_noise = audit_run(f"{directory}/noiseless", 4000)
    print(f"claimed {EPSILON}; audited {with_noise:.2f}; without the noise {without_noise:.2f}")
