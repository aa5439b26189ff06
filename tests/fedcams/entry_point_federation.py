"""A federation of three clients with two faults, and a plain Flower app that trains it.

In round 2, client 1 sends NaN and loses its stored residual. So round 3 must repair it.
"""

import os
import sys
from pathlib import Path

import safetensors.torch
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

import fedcams
from compression.codec import derive_seed
from conf.compose import compose
from conf.typed import create_builder
from tests import zoo
from workloads.workload import Workload

MODEL = ("model=custom", f"model._target_={__spec__.name}.Faulty")
OVERRIDES = (*MODEL, "strategy=fedcams", "strategy.server_lr=0.1", "rounds=4", "partition=iid")
OVERRIDES += ("local.epochs=1", "local.batch_size=128", "local.lr=0.5", "threads=1", "device=cpu")


class Faulty(zoo.Linear):
    def forward(self, images):
        if self.training and torch.initial_seed() == derive_seed(0, "training", 2, 1) + 1:
            for path in Path(os.environ["STATE_ROOT"]).glob("**/1/*.safetensors"):
                path.unlink()
            return super().forward(images) * torch.nan
        return super().forward(images)


def load_workload():
    build = create_builder(compose(OVERRIDES))
    return Workload(build, build("data").describe({"server": {}}), 0, torch.device("cpu"))


def train_client(message, context):
    torch.set_num_threads(1)
    config, workload = message.content["config"], load_workload()
    client = config["nodes"].index(str(context.node_id))
    indices = torch.from_numpy(workload.create_partitions(3)[str(client)])
    model = workload.model.module.train()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    seed = derive_seed(0, "training", config["server-round"], client)
    torch.manual_seed(seed + 1)
    generator = torch.Generator().manual_seed(seed)
    order = indices[torch.randperm(len(indices), generator=generator)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for inputs, targets in workload.data.train.iterate_batches(order, 128, generator):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(indices)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


def run_server(grid, context):
    while len(nodes := sorted(grid.get_node_ids())) < 3:
        pass
    strategy = fedcams.FedCAMS(server_lr=0.1, fraction_evaluate=0)
    arrays = ArrayRecord(load_workload().model.module.state_dict())
    config = ConfigRecord({"nodes": list(map(str, nodes))})
    result = strategy.start(grid, arrays, 4, train_config=config)
    safetensors.torch.save_file(result.arrays.to_torch_state_dict(), sys.argv[1])


if __name__ == "__main__":
    from transport.ray_local import keep_ray_local

    keep_ray_local()
    from flwr.simulation import run_simulation

    client_app, server_app = ClientApp(mods=[fedcams.mod]), ServerApp()
    client_app.train()(train_client)
    server_app.main()(run_server)
    resources = {"init_args": {"num_cpus": 1}, "client_resources": {"num_cpus": 1}}
    run_simulation(server_app, client_app, 3, backend_config=resources)
