name: alie
_target_: strategies.round.attacks.ALittleIsEnough
fraction: 0.2
scale: 1.5
