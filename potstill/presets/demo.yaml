# `potstill demo`: drawn shapes with few labels, and an auxiliary head that only the teachers learn.
data: {labels: [shape, fill]}
augment: {min_crop: 0.8, flip: true, rotation: 180}
teachers:
  - name: vit-tiny
    backbone: vit_tiny_patch16_224.augreg_in21k_ft_in1k
    size: 96
    mode: full
    epochs: 10
    batch_size: 12
    learning_rate: 0.0001
    auxiliary: {head: fill}
  - name: mobilenet
    backbone: mobilenetv3_large_100.ra_in1k
    size: 80
    mode: full
    epochs: 8
    batch_size: 12
    learning_rate: 0.00005
    auxiliary: {head: fill}
student:
  backbone: mobilenetv4_conv_small.e2400_r224_in1k
  size: 48
  epochs: 3
  learning_rate: 0.0002
  control_rates: [1, 0.3]
  control_same_steps: true
report: {learning_curve: []}
