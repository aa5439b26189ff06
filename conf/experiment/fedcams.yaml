# @package _global_
# Wang, Lin and Chen, "Communication-Efficient Adaptive Federated Learning" (arXiv 2205.02719).
# The values are those of the authors' command for ResNet-18 on CIFAR-10 (jinghuichen/FedCAMS).
# It publishes none for ConvMixer or CIFAR-100, which take the same ones here.
defaults:
  - override /strategy: fedams
  - override /data: cifar10
  - override /model: resnet18
  - override /partition: iid

rounds: 500
weighting: uniform
clients: {total: 100, per_round: 10}
local: {epochs: 3, batch_size: 20, lr: 0.01}

when:
  # The paper's equations have no bias correction, but the code that this rate belongs to has.
  strategy=fedams,fedcams: strategy.server_lr=1.0 strategy.eps=0.001 strategy.bias_correction=true
  # Not published with the code. This eps is the root of FedAMS's, so it bounds their steps alike.
  strategy=fedamsgrad,fedadam,fedyogi: strategy.server_lr=1.0 strategy.eps=0.0316 strategy.bias_correction=true
  # The code adds eps to the corrected sqrt(v), except in FedYogi.
  strategy=fedamsgrad,fedadam: strategy.eps_after_correction=true

ablations:
  strategies:
    - data=cifar10,cifar100 model=resnet18,convmixer strategy=fedams,fedamsgrad,fedadam,fedyogi,fedavg
  compression:
    - model=resnet18,convmixer compression=none,sign
    - model=resnet18,convmixer compression=topk compression.ratio=0.015625,0.0078125,0.00390625
  cohort:
    - model=resnet18,convmixer clients.per_round=5,10,20
  epochs:
    - local.epochs=3,10,30,100
