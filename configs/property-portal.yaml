# After Alma Media: multi-label tags from frozen backbones with logistic heads, against LoRA with BCE.
# `potstill sweep configs/property-portal.yaml` searches LoRA's settings.
preset: balanced
data:
  source: ../data/objects/labels.csv
  labels: objects
  empty: unknown
teachers:
  - {name: siglip, backbone: google/siglip-base-patch16-224}
  - {name: dinov2, backbone: facebook/dinov2-small, size: 224}
  - {name: lora, backbone: facebook/dinov2-small, size: 224, mode: lora, epochs: 5}
sweep:
  judge: ensemble
  trials: 20
  search:
    teachers.lora.learning_rate: {low: 1e-4, high: 1e-2, log: true}
    teachers.lora.lora_rank: [4, 8, 16]
