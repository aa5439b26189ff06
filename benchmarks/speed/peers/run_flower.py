"""Stock Flower: its FedAvg, and one node for each client, on an actor for each core.

`quickstart` loads data as Flower's PyTorch quickstart does: a Hugging Face data set of images,
torchvision's transforms, and a DataLoader. Otherwise each actor keeps tensors in memory.
"""

import common
from common import case

from transport.ray_local import keep_ray_local

keep_ray_local()  # It stops Ray from probing the network, and so also starts it sooner.

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict  # noqa: E402
from flwr.clientapp import ClientApp  # noqa: E402
from flwr.serverapp import ServerApp  # noqa: E402
from flwr.serverapp.strategy import FedAvg  # noqa: E402
from flwr.simulation import run_simulation  # noqa: E402

if case.quickstart:
    import quickstart_data as data
else:
    data = common

client_app, server_app = ClientApp(), ServerApp()


@client_app.train()
def train(message, context):
    client = context.node_config["partition-id"]
    model = common.build_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    common.train_model(model, data.iterate_train_batches(client))
    metrics = MetricRecord({"num-examples": len(common.load_partitions()[client])})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@server_app.main()
def main(grid, context):
    model = common.build_model()

    def evaluate(round, arrays):
        if round:
            model.load_state_dict(arrays.to_torch_state_dict())
            common.append_metrics(*common.evaluate_model(model, data.iterate_test_batches()))

    strategy = FedAvg(
        fraction_train=case.per_round / case.clients,
        fraction_evaluate=0.0,
        min_train_nodes=case.per_round,
        min_available_nodes=case.clients,
    )
    strategy.start(grid, ArrayRecord(model.state_dict()), case.rounds, evaluate_fn=evaluate)


resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0.0}}
run_simulation(server_app, client_app, case.clients, backend_config=resources)
