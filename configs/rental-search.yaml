# After Exness: two heads from disjoint data sets, MLP heads refitted after tuning, SAM and strong augmentation, with
# a ViT beside an EfficientNet.
preset: balanced
data:
  source: ../data/houses/labels.csv
  group: listing
  others:
    - {source: ../data/places16/labels.csv}
augment: {perspective: 0.15, rotation: 10, colour: 0.3}
teachers:
  - &tuned
    name: vit
    backbone: vit_small_patch16_224.augreg_in21k_ft_in1k
    mode: full
    hidden: 256
    refit_heads: true
    sam_radius: 0.05
    schedule: cosine
    epochs: 5
  - {<<: *tuned, name: efficientnet, backbone: efficientnet_b0.ra_in1k, schedule: step}
student:
  hidden: 256
