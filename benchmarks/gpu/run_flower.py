"""Stock Flower's FedAvg: python -m benchmarks.gpu.run_flower ACTOR_COUNT DIRECTORY OVERRIDE...

In Flower's favour, each actor keeps its model and data on the GPU, and no checkpoint is written.
"""

import sys
from functools import cache
from pathlib import Path

from torch import nn

from benchmarks.gpu.workload import PlainWorkload, RoundTimer
from transport.ray_local import keep_ray_local


@cache
def load_workload(overrides: tuple[str, ...]) -> tuple[PlainWorkload, nn.Module]:
    plain = PlainWorkload(overrides)
    return plain, plain.create_model()


def main(actor_count: int, directory: Path, overrides: tuple[str, ...]) -> None:
    keep_ray_local()
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    client_app, server_app = ClientApp(), ServerApp()
    plain, model = load_workload(overrides)
    clients, timer = plain.settings.clients, RoundTimer(directory)

    @client_app.train()
    def train_client(message, context):
        # Imported by name, so that the cache lives as long as the actor.
        from benchmarks.gpu.run_flower import load_workload

        plain, model = load_workload(overrides)
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        plain.train_client(model, context.node_config["partition-id"])
        metrics = MetricRecord({"num-examples": 1})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    def evaluate_round(round, arrays):
        if round:
            model.load_state_dict(arrays.to_torch_state_dict())
            plain.evaluate_model(model)
            timer.end_round()

    @server_app.main()
    def run_server(grid, context):
        strategy = FedAvg(
            fraction_train=clients.per_round / clients.total,
            fraction_evaluate=0.0,
            min_train_nodes=clients.per_round,
            min_available_nodes=clients.total,
        )
        arrays = ArrayRecord(model.state_dict())
        result = strategy.start(grid, arrays, plain.settings.rounds, evaluate_fn=evaluate_round)
        if len(result.train_metrics_clientapp) < plain.settings.rounds:
            (directory / "metrics.jsonl").unlink()  # Flower goes on when its clients fail.

    gpu_fraction = int(1e4 / actor_count) / 1e4 if plain.device.type == "cuda" else 0.0
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": gpu_fraction},
        "init_args": {"num_cpus": actor_count},
    }
    run_simulation(server_app, client_app, clients.total, backend_config=backend)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), tuple(sys.argv[3:]))
