name: hf
_target_: workloads.data.hf.HubData
dataset: null
subset: null
path: null
input: null
label: label
classes: null
min_count: 5
ignore: []
group_column: null
owner: ${oc.select:partition.by,null}
holdout: 0.2
quoting: null
encoding: utf-8
sheet_name: null
# Texts
tokenizer: ${oc.select:model.pretrained,null}
max_length: 128
# Images
size: 64
channels: 3
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
pixel_range: null
augment: false
memory: 1.0
