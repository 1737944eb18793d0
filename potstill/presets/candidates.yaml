# By preset, the students that the search chooses from. Each trains for its `epoch_share` of `student.epochs`.
# A run skips the trial export of these backbones, so list only ones that are known to export.
fast:
  - &mobilenet {backbone: mobilenetv3_large_100.ra_in1k, size: 144}
  - &dinov2 {backbone: facebook/dinov2-small, size: 70, learning_rate: 0.0001, layer_decay: 0.85, epoch_share: 0.3}
  - {<<: *dinov2, size: 98}
  - {<<: *dinov2, size: 126}
  - {<<: *dinov2, size: 168, epoch_share: 0.2}
  - &vit {backbone: vit_small_patch16_224.augreg_in21k_ft_in1k, size: 128, learning_rate: 0.0001, layer_decay: 0.85, epoch_share: 0.3}
  - {<<: *vit, size: 176}
balanced: []
best: []
