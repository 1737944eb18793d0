# A hard task with few labels, where a better-pretrained student is worth its cost. Only its last blocks learn, from
# stored activations. Raise `size` for more accuracy.
preset: fast
data:
  source: ../data/places16/labels.csv
  unlabelled: [../data/places16/unlabelled, ../data/objects/images]
teachers:
  - {name: siglip, backbone: google/siglip-base-patch16-224, size: 224}
  - {name: dinov2, backbone: facebook/dinov2-small, size: 168}
student:
  backbone: facebook/dinov2-small
  size: 98
  tuned_blocks: 4
  store_activations: true
  learning_rate: 0.0001
  epochs: 2
  control_rates: [1]
export:
  precisions: [fp32, int8]
