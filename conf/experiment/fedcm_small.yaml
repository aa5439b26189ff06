# @package _global_
# The FedCM paper's questions at a laptop's size: less data, model, local work and rounds.
defaults:
  - override /strategy: fedcm
  - override /data: fashion_mnist
  - override /model: mlp
  - override /partition: dirichlet

rounds: 100
weighting: uniform
clients: {total: 100, per_round: 10}
local: {epochs: 2, batch_size: 50, lr: 0.1, lr_decay: 0.98, weight_decay: 0.001, clip_norm: 10}
eval: {every: 5}

when:
  partition=dirichlet: partition.alpha=0.6
  # Tuned by benchmarks/papers, on the Dirichlet split.
  strategy=fedcm: local.lr=1.6 strategy.server_lr=1.0 strategy.alpha=0.1
  strategy=fedavg,scaffold: local.lr=0.2 strategy.server_lr=1.0
  strategy=fedadam: local.lr=0.1 strategy.server_lr=0.02 strategy.eps=0.001
  strategy=feddyn: local.lr=0.4 strategy.server_lr=1.0 strategy.alpha=0.0333
  strategy=fedavg,scaffold clients.total=500: strategy.server_lr=2.0
  strategy=fedadam clients.total=500: local.lr=0.2 strategy.server_lr=0.005 strategy.eps=1e-4
  strategy=feddyn clients.total=500: local.lr=0.2 strategy.server_lr=2.0 strategy.alpha=0.1

ablations:
  strategies:
    - partition=dirichlet,iid clients.total=100,500 strategy=fedcm,fedavg,fedadam,scaffold,feddyn
  alpha:
    - strategy.alpha=0.01,0.03,0.05,0.1,0.3,1
