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
  name: folder
  _target_: workloads.data.folder.ImageFolder
  path: /tmp/stored-runs/scans
  size: 4
  channels: 1
  mean:
  - 0.485
  - 0.456
  - 0.406
  std:
  - 0.229
  - 0.224
  - 0.225
  augment: false
  classes: null
  class_level: null
  partition: iid
  holdout: 0.2
  memory: 1.0
model:
  name: mlp
  _target_: workloads.models.small.mlp
  weights: null
  hidden: []
partition:
  name: iid
  _target_: workloads.partitions.Iid
task:
  name: default
  _target_: workloads.task.Task
rounds: 1
output: /tmp/stored-runs/images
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
