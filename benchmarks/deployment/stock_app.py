"""The baseline: Flower's own FedAvg, with clients that don't train at all."""

import json
import time
from pathlib import Path

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from safetensors.torch import load_file

server = ServerApp()
client = ClientApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    directory, ends = Path(str(context.run_config["directory"])), {}
    for path in sorted(directory.glob("*.safetensors")):
        times = ends[path.stem] = []
        FedAvg(fraction_evaluate=0).start(
            grid,
            ArrayRecord(load_file(path)),
            num_rounds=int(context.run_config["rounds"]),
            evaluate_fn=lambda *_, times=times: times.append(time.perf_counter()),
        )
    (directory / "ends.json").write_text(json.dumps(ends))


@client.train()
def train(message: Message, context: Context) -> Message:
    state = message.content["arrays"].to_torch_state_dict()
    # Flower sends equal arrays only once, and trained ones are never equal.
    step = context.node_id % 1000 / 1e6
    state = {name: t + step if t.is_floating_point() else t for name, t in state.items()}
    reply = {"arrays": ArrayRecord(state), "metrics": MetricRecord({"num-examples": 2})}
    return Message(RecordDict(reply), reply_to=message)
