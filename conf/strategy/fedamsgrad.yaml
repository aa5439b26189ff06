name: fedamsgrad
_target_: strategies.fedamsgrad.FedAMSGrad
server_lr: 0.01
beta1: 0.9
beta2: 0.99
eps: 0.001
bias_correction: false
eps_after_correction: false
