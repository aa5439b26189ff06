name: label_flip
_target_: strategies.round.attacks.LabelFlip
fraction: 0.2
