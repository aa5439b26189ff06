name: fedadam
_target_: strategies.fedadam.FedAdam
server_lr: 0.01
beta1: 0.9
beta2: 0.99
eps: 0.001
bias_correction: false
eps_after_correction: false
