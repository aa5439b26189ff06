"""BlazeFL's recommended mode: a thread for each core, on free-threaded Python."""

import copy
import sys

import common
import torch
from blazefl.contrib import FedAvgBaseServerHandler, FedAvgThreadPoolClientTrainer
from common import case


class Loader:
    """Slices of tensors in memory, which are quicker than a DataLoader."""

    def __init__(self, client):
        self.client = client
        self.dataset = None if client is None else common.load_partitions()[client]

    def __iter__(self):
        return (
            common.iterate_test_batches()
            if self.client is None
            else common.iterate_train_batches(self.client)
        )


class Workload:
    template = common.build_model()

    def select_model(self, name):
        return copy.deepcopy(self.template)

    def get_dataloader(self, type_, cid, batch_size, generator):
        return Loader(cid)


class Clients(FedAvgThreadPoolClientTrainer):
    def worker(self, *args):
        torch.set_num_threads(1)
        return super().worker(*args)

    def progress_fn(self, futures):
        return futures


assert not sys._is_gil_enabled()
common.load_tensors("train")
shared = {"model_selector": Workload(), "model_name": "", "dataset": Workload(), "device": "cpu"}
shared |= {"num_clients": case.clients, "batch_size": case.batch_size, "seed": case.seed}
server = FedAvgBaseServerHandler(
    **shared, global_round=case.rounds, sample_ratio=case.per_round / case.clients
)
clients = Clients(**shared, epochs=1, lr=case.lr, num_parallels=common.CORE_COUNT)
while not server.is_stopped():
    clients.local_process(server.downlink_package(), server.sample_clients())
    for package in clients.uplink_package():
        server.load(package)
    torch.set_num_threads(common.CORE_COUNT)
    summary = server.get_summary()
    common.append_metrics(summary["server_loss"], summary["server_acc"])
