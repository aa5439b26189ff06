name: hf
_target_: workloads.models.hf.hf
weights: null
pretrained: ???
revision: null
lora_rank: null
lora_alpha: 16
lora_targets: null
