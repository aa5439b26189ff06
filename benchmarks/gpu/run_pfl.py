"""pfl's FedAvg: python -m benchmarks.gpu.run_pfl PROCESS_COUNT DIRECTORY OVERRIDE...

In pfl's favour, a client's data is augmented once for all epochs, and no checkpoint is written.
"""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path


def run_rank(directory: Path, overrides: list[str]) -> None:
    import torch

    # pfl asks for NCCL, which refuses two processes on one GPU.
    init_process_group = torch.distributed.init_process_group
    torch.distributed.init_process_group = lambda backend: init_process_group("gloo")

    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.central_evaluation import CentralEvaluationCallback
    from pfl.data import FederatedDataset, get_user_sampler
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics, Weighted
    from pfl.model.pytorch import PyTorchModel

    from benchmarks.gpu.workload import EVALUATION_BATCH_SIZE, PlainWorkload, RoundTimer

    plain, timer = PlainWorkload(overrides), RoundTimer(directory)
    settings = plain.settings

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = plain.create_model()

        def loss(self, inputs, targets):
            if not self.training:
                self.train()
            return torch.nn.functional.cross_entropy(self.inner(inputs), targets.long())

        @torch.no_grad()
        def metrics(self, inputs, targets):
            if self.training:
                self.eval()
            correct_count = int((self.inner(inputs).argmax(1) == targets).sum())
            return {"accuracy": Weighted(correct_count, len(targets))}

    class TimedEvaluation(CentralEvaluationCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            self._eval(model)
            if os.environ.get("RANK", "0") == "0":
                timer.end_round()
            return False, Metrics()

    class AveragingWithoutClientScores(FederatedAveraging):
        def get_next_central_contexts(self, *args, **kwargs):
            contexts, *rest = super().get_next_central_contexts(*args, **kwargs)
            return contexts and tuple(replace(c, do_evaluation=False) for c in contexts), *rest

    def load_client(client):
        return Dataset(next(plain.iterate_epoch(client, len(plain.partitions[client]))))

    module, evaluation = Model(), NNEvalHyperParams(local_batch_size=EVALUATION_BATCH_SIZE)
    sampler = get_user_sampler("random", list(range(settings.clients.total)))
    AveragingWithoutClientScores().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=settings.rounds,
            evaluation_frequency=settings.rounds + 1,
            train_cohort_size=settings.clients.per_round,
            val_cohort_size=0,
        ),
        backend=SimulatedBackend(FederatedDataset(load_client, sampler), None),
        model=PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), 1.0)),
        model_train_params=NNTrainHyperParams(
            local_learning_rate=settings.local.lr,
            local_num_epochs=settings.local.epochs,
            local_batch_size=settings.local.batch_size,
        ),
        model_eval_params=evaluation,
        callbacks=[TimedEvaluation(Dataset(plain.test_tensors), evaluation, frequency=1)],
        send_metrics_to_platform=False,
    )


def start_ranks(process_count: int) -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    environment |= {"TORCHELASTIC_RUN_ID": "0", "WORLD_SIZE": str(process_count), "LOCAL_RANK": "0"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "2"}
    ranks = [
        subprocess.Popen(
            sys.orig_argv, executable=sys.executable, env=environment | {"RANK": str(rank)}
        )
        for rank in range(process_count)
    ]
    return max(abs(rank.wait()) for rank in ranks)


if __name__ == "__main__":
    if sys.argv[1] != "1" and "RANK" not in os.environ:
        sys.exit(start_ranks(int(sys.argv[1])))
    run_rank(Path(sys.argv[2]), sys.argv[3:])
