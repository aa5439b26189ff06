name: folder
_target_: workloads.data.folder.ImageFolder
path: null
size: 64
channels: 3
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
pixel_range: null
augment: false
classes: null
min_count: 5
class_level: null
split_directories: null
partition: ${partition.name}
holdout: 0.2
memory: 1.0
