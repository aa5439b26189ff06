name: custom
_target_: ???
_adapter_: workloads.data.custom.adapt
path: null
holdout: 0.2
classes: null
ignore_index: null
min_count: 5
