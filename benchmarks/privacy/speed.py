"""The CPU time and memory of a private step, against each of Opacus's modes.

    python -m benchmarks.privacy.speed

A step is per-example clipping, noise and SGD on one thread. Every step has the same batch size,
because Poisson samples would differ by more than some methods do. For the time, the methods
alternate in one process; for the memory, each has its own. Opacus has its fastest noise, PyTorch's.
"""

import re
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch

from client_app.training.private_model import PrivacyUnits, PrivateJob, PrivateModel
from conf.schema import Local
from storage.privacy_ledger import RunBudget
from strategies.algorithm import Correction
from workloads.device import retain_freed_memory
from workloads.models.small import cnn
from workloads.module import FlatModel
from workloads.source import Description
from workloads.task import Task
from workloads.tensors import TensorExamples

METHODS = ("fedcams", "hooks", "ghost", "functorch", "ew")
BATCH_SIZES = {"cnn": 256, "lora": 32}
STEP_COUNT = 15


def create_workload(name, count):
    """Return the model, its inputs and its labels. The LoRA model is a BERT of 4 x 256."""
    if name == "cnn":
        description = Description(input_shape=(1, 28, 28), outputs=10, classes=None)
        return cnn(description), torch.randn(count, 1, 28, 28), torch.randint(10, (count,))
    import peft
    import transformers

    config = transformers.BertConfig(
        hidden_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=1024,
        num_labels=10,
    )
    model = peft.get_peft_model(
        transformers.BertForSequenceClassification(config),
        peft.LoraConfig(r=8, task_type="SEQ_CLS"),
    )
    return model, torch.randint(1, 30000, (count, 64)), torch.randint(10, (count,))


def create_fedcams_steps(module, task, examples, batch_size):
    flat = FlatModel(module, torch.device("cpu"))
    model = PrivateModel(flat, task, Local(epochs=1, batch_size=batch_size, lr=0.1), 1.0)
    indices = torch.arange(len(examples))
    budget = RunBudget(
        epsilon=3,
        delta=1e-5,
        count_epsilon=0,
        unit_count=len(examples),
        sampling_rate=1,
        noise_multiplier=1,
        max_step_count=STEP_COUNT,
        step_count=STEP_COUNT,
    )
    return lambda step_count: model.train_privately(
        PrivateJob(
            model=flat.copy_weights(),
            buffers=flat.copy_buffers(),
            correction=Correction(),
            examples=examples,
            indices=indices,
            epochs=1,
            batch_size=batch_size,
            lr=0.1,
            seed=0,
            units=PrivacyUnits(indices, None),
            budget=budget,
            charged_step_count=step_count,
        )
    )


def create_opacus_steps(mode, module, task, examples, batch_size):
    import opacus

    loss_function = torch.nn.CrossEntropyLoss()
    dataset = torch.utils.data.TensorDataset(examples.inputs, examples.targets)
    wrapped, optimizer, *criterion, _ = opacus.PrivacyEngine().make_private(
        module=module.train(),
        optimizer=torch.optim.SGD([p for p in module.parameters() if p.requires_grad], lr=0.1),
        criterion=loss_function,
        data_loader=torch.utils.data.DataLoader(dataset, batch_size),
        noise_multiplier=1,
        max_grad_norm=1,
        grad_sample_mode=mode,
        poisson_sampling=False,
    )
    loss_function = criterion[0] if criterion else loss_function

    def run_steps(step_count):
        for _ in range(step_count):
            inputs, targets = dataset.tensors
            optimizer.zero_grad()
            loss_function(task.forward(wrapped, inputs), targets).backward()
            optimizer.step()

    return run_steps


def create_steps(name, method):
    """Return a function that runs a number of steps."""
    module, inputs, labels = create_workload(name, BATCH_SIZES[name])
    description = Description(
        input_shape=(), outputs=10, classes=tuple("0123456789"), preprocessing={"kind": "image"}
    )
    arguments = module, Task(description=description), TensorExamples(inputs, labels), len(labels)
    if method == "fedcams":
        return create_fedcams_steps(*arguments)
    return create_opacus_steps(method, *arguments)


def compare_methods(name):
    functions = {method: create_steps(name, method) for method in METHODS}
    seconds = {method: [] for method in METHODS}
    for method in METHODS * (1 + STEP_COUNT):
        start = time.process_time()
        functions[method](1)
        seconds[method].append(time.process_time() - start)
    for method in METHODS:
        command = [sys.executable, "-m", "benchmarks.privacy.speed", name, method]
        megabytes = subprocess.check_output(command, text=True).strip()
        milliseconds = 1000 * statistics.median(seconds[method][1:])
        print(f"{name} {method}: {milliseconds:.0f} ms, {megabytes} MB", flush=True)


def read_peak_megabytes():
    """Unlike `ru_maxrss`, this doesn't inherit the parent's peak."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    retain_freed_memory()
    torch.set_num_threads(1)
    if sys.argv[2:]:
        create_steps(*sys.argv[1:])(3)
        print(read_peak_megabytes())
    else:
        for name in sys.argv[1:] or BATCH_SIZES:
            compare_methods(name)
