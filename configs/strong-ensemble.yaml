# The strongest ensemble for places16 that two cores have trained. Run it with --until ensemble.
preset: fast
data:
  source: ../data/places16/labels.csv
teachers:
  - {name: siglip2-large, backbone: google/siglip2-large-patch16-256}
  - {name: siglip, backbone: google/siglip-base-patch16-224}
  - {name: dinov2, backbone: facebook/dinov2-small, size: 168}
