name: fednova
_target_: strategies.fednova.FedNova
server_lr: 1.0
