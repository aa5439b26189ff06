"""A deployed LoRA node against a plain transformers loop, and a resume after SIGKILL. Linux only.

    python -m benchmarks.language.node DIRECTORY

Both train the same padded batches on one thread, in float32 arithmetic. A speed is the median over
the rounds without evaluation, in CPU seconds of the process, so it includes a node's messages.
"""

import json
import re
import shutil
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import psutil

from benchmarks.deployment.local import LocalDeployment, has_same_model
from tests.processes import wait_until

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUND_COUNT, STEP_COUNT, BATCH_SIZE, LENGTH = 5, 2, 2, 128
MODEL = f"model.pretrained={PRETRAINED}"
SETTINGS = (
    *("data=text", f"data.max_length={LENGTH}", "model=hf", MODEL, "model.lora_rank=8"),
    *(f"rounds={ROUND_COUNT}", f"local.steps={STEP_COUNT}", f"local.batch_size={BATCH_SIZE}"),
    "eval.every=100",
)


def read_peak_megabytes(pid):
    """Return 0 for a process that has exited."""
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 / 1e6 if match else 0


def compute_tokens_per_second(round_end_times):
    seconds = statistics.median(end - start for start, end in pairwise(round_end_times))
    return STEP_COUNT * BATCH_SIZE * LENGTH / seconds


def measure_plain_loop():
    import peft
    import torch
    import transformers

    torch.set_num_threads(1)
    base = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    times = []
    for _ in range(ROUND_COUNT - 1):
        for input_ids in torch.randint(base.config.vocab_size, (STEP_COUNT, BATCH_SIZE, LENGTH)):
            model(input_ids=input_ids, labels=input_ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        times.append(time.process_time())
    speed = compute_tokens_per_second(times)
    print(json.dumps({"tokens_per_second": speed, "peak_mb": read_peak_megabytes("self")}))


def start_processes(deployment, run_name):
    """Each is a new interpreter, as the plain loop is."""
    command, kits = (sys.executable, "-m", "fedcams"), deployment.kits
    options = ("threads=1", "device=cpu")
    output, data = f"output={deployment.directory / run_name}", deployment.directory / "text"
    server = deployment.start_program(*command, "server", kits / "server", *SETTINGS, output)
    node = deployment.start_program(
        *command, "node", kits / "a", MODEL, f"data.path={data}", *options
    )
    return server, node


def measure_node(deployment):
    server, node = start_processes(deployment, "whole")
    times, peak = [], 0
    while node.is_running:
        peak = max(peak, read_peak_megabytes(node.pid))
        if len(times) < min(len(deployment.read_metrics("whole")), ROUND_COUNT - 1):
            times.append(sum(psutil.Process(node.pid).cpu_times()[:2]))
        time.sleep(0.1)
    server.assert_exit_success(600)
    return {"tokens_per_second": compute_tokens_per_second(times), "peak_mb": peak}


def check_resume(deployment):
    processes = start_processes(deployment, "killed")
    wait_until(lambda: len(deployment.read_metrics("killed")) >= 2, deployment.read_logs, 3600)
    for process in processes:
        process.kill()
    for process in start_processes(deployment, "killed"):
        process.assert_exit_success(3600)
    return has_same_model(deployment.directory / "whole", deployment.directory / "killed")


def main(root):
    (root / "text").mkdir(parents=True)
    documentation = Path(__file__).parents[2] / "docs"
    shutil.copy(documentation / "running.md", root / "text/train.txt")
    (root / "text/test.txt").write_text((documentation / "faults.md").read_text()[:2600])
    code = f"from {__spec__.name} import measure_plain_loop; measure_plain_loop()"
    print("plain loop", subprocess.check_output([sys.executable, "-c", code], text=True), end="")
    with LocalDeployment(root, ["a"]) as deployment:
        print("node", json.dumps(measure_node(deployment)), flush=True)
        sizes = {str(p.relative_to(root)): p.stat().st_size for p in root.rglob("*.safetensors")}
        print("file sizes", json.dumps(sizes, indent=1), flush=True)
        print("the killed run has the same model:", check_resume(deployment))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
