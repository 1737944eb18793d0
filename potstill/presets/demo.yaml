# `potstill demo`: handwritten digits, with an auxiliary head that only the teachers keep.
data: {labels: [digit, strokes]}
augment: {min_crop: 0.85, flip: false}
teachers:
  - {name: vit-tiny, backbone: vit_tiny_patch16_224.augreg_in21k_ft_in1k, size: 64, mode: lora, epochs: 3, learning_rate: 0.002}
  - {name: vit-small, backbone: vit_small_patch16_224.augreg_in21k_ft_in1k, size: 64, mode: frozen}
student: {size: 64, epochs: 5, heads: [digit], control_rates: [1]}
