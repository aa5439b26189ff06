name: sign_flip
_target_: strategies.round.attacks.SignFlip
fraction: 0.2
scale: 5.0
