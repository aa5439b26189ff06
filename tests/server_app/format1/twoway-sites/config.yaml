seed: 0
device: cpu
threads: 1
clients:
  total: 2
  per_round: 2
local:
  epochs: 1
  batch_size: 50
  lr: 0.1
  lr_decay: 1.0
  cosine_rounds: null
  momentum: 0.0
  weight_decay: 0.0
  clip_norm: null
  precision: float32
  cuda_graphs: false
strategy:
  name: fedams
  _target_: strategies.fedams.FedAMS
  server_lr: 0.1
  beta1: 0.9
  beta2: 0.99
  eps: 0.001
  bias_correction: false
compression:
  name: twoway
  _target_: compression.twoway.twoway
  coarseness: 1.0
data:
  name: digits
  _target_: workloads.data.digits.Digits
  validation: 0.0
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
rounds: 4
output: /tmp/runs/twoway-sites
engine: inprocess
workers: null
weighting: examples
eval:
  every: 1
  where: sites
faults:
  quorum: 0.5
  deadline: null
  grace: 60.0
  patience: 3600.0
  max_examples: 100000000
tracking:
  name: none
