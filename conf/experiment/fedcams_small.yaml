# @package _global_
# The FedCAMS paper's questions at a laptop's size. Only the clients are as in the paper.
defaults:
  - override /strategy: fedams
  - override /data: fashion_mnist
  - override /model: mlp
  - override /partition: iid

rounds: 100
weighting: uniform
clients: {total: 100, per_round: 10}
local: {epochs: 1, batch_size: 50}
eval: {every: 5}

# Tuned by benchmarks/papers.
when:
  strategy=fedams,fedcams: local.lr=0.2 strategy.server_lr=0.01 strategy.eps=1e-8
  strategy=fedamsgrad,fedadam: local.lr=0.2 strategy.server_lr=0.01 strategy.eps=1e-4
  strategy=fedyogi: local.lr=0.2 strategy.server_lr=0.02 strategy.eps=1e-3
  strategy=fedavg: local.lr=0.4 strategy.server_lr=1.0
  strategy=fedams,fedcams compression=sign: local.lr=0.1 strategy.eps=1e-6
  strategy=fedams,fedcams compression.ratio=0.015625: strategy.server_lr=0.02 strategy.eps=1e-6
  strategy=fedams,fedcams compression.ratio=0.0078125: local.lr=0.1 strategy.eps=1e-6
  strategy=fedams,fedcams compression.ratio=0.00390625: local.lr=0.1

ablations:
  strategies:
    - strategy=fedams,fedamsgrad,fedadam,fedyogi,fedavg
  compression:
    - compression=none,sign
    - compression=topk compression.ratio=0.015625,0.0078125,0.00390625
  cohort:
    - clients.per_round=5,10,20
  epochs:
    - rounds=30 local.epochs=1,3,10,30,100
