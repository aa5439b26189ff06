name: diloco
_target_: strategies.diloco.DiLoCo
server_lr: 0.7
beta: 0.9
