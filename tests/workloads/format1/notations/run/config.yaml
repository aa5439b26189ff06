seed: 0
device: cpu
threads: 1
clients:
  total: 1
  per_round: 1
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
  name: csv
  _target_: workloads.data.table.source.Tables
  path: null
  label: label
  regression: null
  classes: null
  features: null
  ignore: []
  categorical: []
  owner: null
  holdout: 0.2
  min_count: 5
  decimal: null
  encoding: utf-8
model:
  name: mlp
  _target_: workloads.models.small.mlp
  weights: null
  hidden:
  - 4
partition:
  name: dirichlet
  _target_: workloads.partitions.Dirichlet
  alpha: 0.3
task:
  name: default
  _target_: workloads.task.Task
rounds: 1
output: /tmp/fx/run
engine: flower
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
