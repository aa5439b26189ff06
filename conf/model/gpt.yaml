name: gpt
_target_: workloads.models.gpt.gpt
weights: null
width: 128
depth: 4
