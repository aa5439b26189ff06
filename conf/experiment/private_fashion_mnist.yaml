# @package _global_
# DP-SGD at epsilon 3 on four IID sites. clients.total=1 is the setting of arXiv 2011.11660.
defaults:
  - override /strategy: fedavg
  - override /data: fashion_mnist
  - override /model: scattering
  - override /partition: iid

rounds: 100
privacy: {epsilon: 3.0}
clients: {total: 4}
local: {steps: 3, batch_size: 500, lr: 0.5, cosine_rounds: 110}
eval: {every: 10}

when:
  clients.total=1: local.batch_size=2000 local.lr=1.0

ablations:
  sites:
    - clients.total=1
    - compression=none,twoway
