# A hard task with few labels, where a better-pretrained student is worth its cost. Raise `size` for more accuracy.
preset: fast
data:
  source: ../../shared/data/places16/labels.csv
  unlabelled: ../../shared/data/places16/unlabelled
teachers:
  - {name: siglip, backbone: google/siglip-base-patch16-224, size: 224}
  - {name: dinov2, backbone: facebook/dinov2-small, size: 168}
student: {backbone: facebook/dinov2-small, size: 84, epochs: 3, control_rates: [1]}
export:
  precisions: [fp32, fp16, int8]
