"""pfl with a process for each core, started directly, which is quicker than through torchrun."""

import os
import socket
import subprocess
import sys
from dataclasses import replace


def main():
    import common
    import torch
    from common import case
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.central_evaluation import CentralEvaluationCallback
    from pfl.data import FederatedDataset, get_user_sampler
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics, Weighted
    from pfl.model.pytorch import PyTorchModel

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = common.build_model()

        def loss(self, inputs, targets):
            if not self.training:
                self.train()
            return torch.nn.functional.cross_entropy(self.inner(inputs), targets.long())

        @torch.no_grad()
        def metrics(self, inputs, targets):
            if self.training:
                self.eval()
            outputs, count = self.inner(inputs), len(targets)
            loss = torch.nn.functional.cross_entropy(outputs, targets.long(), reduction="sum")
            correct_count = (outputs.argmax(1) == targets).sum()
            return {
                "loss": Weighted(float(loss), count),
                "accuracy": Weighted(int(correct_count), count),
            }

    class Evaluation(CentralEvaluationCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            stop, metrics = self._eval(model)  # pfl itself would skip round 1.
            if os.environ.get("RANK", "0") == "0":
                scores = metrics.to_simple_dict()
                common.append_metrics(
                    scores["Central val | loss"], scores["Central val | accuracy"]
                )
            return stop, Metrics()

    class Averaging(FederatedAveraging):
        def get_next_central_contexts(self, *args, **kwargs):
            """Without the clients' own evaluation in round 1, which no other peer does."""
            contexts, model, metrics = super().get_next_central_contexts(*args, **kwargs)
            contexts = contexts and tuple(replace(c, do_evaluation=False) for c in contexts)
            return contexts, model, metrics

    module = Model()
    model = PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), 1.0))
    sampler = get_user_sampler("random", list(range(case.clients)))
    clients = FederatedDataset(lambda client: Dataset(common.shuffle_examples(client)), sampler)
    eval_params = NNEvalHyperParams(local_batch_size=common.EVALUATION_BATCH)
    Averaging().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=case.rounds,
            evaluation_frequency=case.rounds + 1,
            train_cohort_size=case.per_round,
            val_cohort_size=0,
        ),
        backend=SimulatedBackend(clients, None),
        model=model,
        model_train_params=NNTrainHyperParams(
            local_learning_rate=case.lr, local_num_epochs=1, local_batch_size=case.batch_size
        ),
        model_eval_params=eval_params,
        callbacks=[Evaluation(Dataset(common.load_tensors("t10k")), eval_params, frequency=1)],
        send_metrics_to_platform=False,
    )


if "RANK" in os.environ or len(os.sched_getaffinity(0)) == 1:
    main()
else:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    count = len(os.sched_getaffinity(0))
    group = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    group |= {"TORCHELASTIC_RUN_ID": "0", "WORLD_SIZE": str(count), "OMP_NUM_THREADS": "1"}
    group |= {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, __file__], env=group | {"RANK": str(rank)})
        for rank in range(count)
    ]
    sys.exit(max(abs(rank.wait()) for rank in ranks))
