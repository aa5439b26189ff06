seed: 0
device: cpu
threads: 1
clients:
  total: 2
  per_round: 2
local:
  epochs: 2
  batch_size: 10
  lr: 0.05
  lr_decay: 1.0
  cosine_rounds: null
  momentum: 0.0
  weight_decay: 0.0
  clip_norm: null
  precision: float32
  cuda_graphs: false
strategy:
  name: fedavg
  _target_: strategies.fedavg.FedAvg
  server_lr: 1.0
compression:
  name: none
  _target_: compression.scheme.none
data:
  name: custom
  _target_: tests.workloads.custom_cases.Masks
  _adapter_: workloads.data.custom.adapt
  path: null
  holdout: 0.2
  void: 99
model:
  name: custom
  _target_: torch.nn.Conv2d
  weights: null
  in_channels: 3
  out_channels: 100
  kernel_size: 1
partition:
  name: iid
  _target_: workloads.partitions.Iid
task:
  name: default
  _target_: workloads.task.Task
rounds: 1
output: /tmp/stored-runs/masks
engine: inprocess
workers: null
weighting: examples
eval:
  every: 1
  where: auto
faults:
  quorum: 0.5
  deadline: null
  grace: 60.0
  patience: 3600.0
  max_examples: 100000000
tracking:
  name: none
