# A fixed recipe without a search: one small teacher, and a student of which only the last blocks learn.
# For other photos: potstill run configs/quick.yaml --set data.source=PATH
preset: fast
data:
  source: ../data/places16/labels.csv
teachers:
  - {name: dinov2, backbone: facebook/dinov2-small, size: 126}
student:
  backbone: facebook/dinov2-small
  size: 98
  tuned_blocks: 2
  store_activations: true
  learning_rate: 0.0001
  epochs: 2
  control_rates: []
export:
  precisions: [fp32, int8]
report:
  learning_curve: []
