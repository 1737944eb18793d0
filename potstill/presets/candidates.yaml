# By preset, the students that the search chooses from. Each trains for its `epoch_share` of `student.epochs`.
# A run skips the trial export of these backbones, so list only ones that are known to export.
fast:
  - &mobilenet {backbone: mobilenetv3_large_100.ra_in1k, size: 144}
  - &dinov2 {backbone: facebook/dinov2-small, size: 98, tuned_blocks: 4, learning_rate: 0.00003, epoch_share: 0.3}
  - {<<: *dinov2, size: 140, epoch_share: 0.2}
  - {<<: *dinov2, size: 168, epoch_share: 0.2}
  - &vit {backbone: vit_small_patch16_224.augreg_in21k_ft_in1k, size: 128, learning_rate: 0.00005, epoch_share: 0.4}
  - {<<: *vit, size: 176, patch_dropout: 0.5, epoch_share: 0.3}
balanced: &on_a_gpu
  - *mobilenet
  - {<<: *mobilenet, size: 224}
  - &whole_dinov2 {backbone: facebook/dinov2-small, size: 98, learning_rate: 0.00003, layer_decay: 0.85, epoch_share: 0.5}
  - {<<: *whole_dinov2, size: 140}
  - {<<: *whole_dinov2, size: 168}
  - {<<: *whole_dinov2, size: 224}
  - &longer_vit {<<: *vit, epoch_share: 0.5}
  - {<<: *longer_vit, size: 176}
  - {<<: *longer_vit, size: 224}
best: *on_a_gpu
# With a speed budget these join any preset's, so that some candidate is just within it.
for_budgets:
  - {backbone: mobilenetv4_conv_small.e2400_r224_in1k, size: 128, learning_rate: 0.00005}
  - {<<: *mobilenet, size: 96}
  - {<<: *mobilenet, size: 224}
  - {<<: *dinov2, size: 70}
  - {<<: *dinov2, size: 84}
  - {<<: *dinov2, size: 196, epoch_share: 0.2}
