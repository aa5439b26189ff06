defaults:
  - _self_
  - compression: none
  - strategy: fedams
  - data: digits
  - model: mlp
  - partition: dirichlet
  - task: default
  - tracking: none
  - aggregation: mean
  - attack: none
  - optional experiment: null

rounds: 100
seed: 0
output: null
engine: flower
device: auto
workers: null
threads: null
weighting: examples

clients:
  total: 100
  per_round: null

local:
  epochs: 2
  batch_size: 10
  lr: 0.05
  lr_decay: 1.0
  cosine_rounds: null
  lr_changes: []
  momentum: 0.0
  weight_decay: 0.0
  clip_norm: null
  precision: float32
  cuda_graphs: true
  personalized_parameters: []
  optimizer: sgd
  optimizer_arguments: {}
  steps: null
  warmup_steps: 0
  accumulation_steps: 1
  gradient_checkpointing: false

validation:
  fraction: 0.0
  early_stopping_rounds: null

privacy:
  secure_aggregation: auto
  min_cohort_size: null
  epsilon: null
  delta: 1.0e-5
  clip_norm: 1.0
  unit: example
  max_total_epsilon: null

eval:
  every: 1
  where: auto
  batch_size: null
  local_baselines: false

faults:
  quorum: 0.5
  deadline: null
  grace: 60
  patience: 3600
  max_examples: 100000000
