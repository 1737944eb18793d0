# The students to choose from when a recipe gives a speed budget and no candidates of its own.
# A run skips the trial export of these backbones, so list only ones that are known to export.
candidates:
  - {backbone: mobilenetv4_conv_small.e2400_r224_in1k, size: 128, learning_rate: 0.00005}
  - {backbone: mobilenetv3_large_100.ra_in1k, size: 96}
  - {backbone: mobilenetv3_large_100.ra_in1k, size: 144}
  - {backbone: efficientnet_b0.ra_in1k, size: 160}
  - {backbone: resnet18.a1_in1k, size: 128}
  - {backbone: vit_tiny_patch16_224.augreg_in21k_ft_in1k, size: 128}
  - {backbone: facebook/dinov2-small, size: 70}
  - {backbone: facebook/dinov2-small, size: 84, blocks: 9}
  - {backbone: facebook/dinov2-small, size: 84}
  - {backbone: facebook/dinov2-small, size: 112}
  - {backbone: facebook/dinov2-small, size: 140}
  - {backbone: facebook/dinov2-small, size: 196}
