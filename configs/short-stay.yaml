# After Airbnb's photo tour: a noisy first stage, auxiliary tasks that differ by teacher, and a learning curve.
# `python benchmarks/tables.py` writes the noisy table.
preset: balanced
data:
  source: ../data/places16/labels.csv
  unlabelled: ../data/places16/unlabelled
  others:
    - {source: ../data/objects/labels.csv, labels: objects, empty: unknown}
teachers:
  - name: staged
    backbone: facebook/dinov2-base
    size: 224
    mode: lora
    epochs: 4
    stages:
      - {data: {source: ../runs/tables/noisy-stage.csv}, epochs: 1}
    auxiliary: {backbone: vit_small_patch16_224.augreg_in21k, weight: 0.3}
  - name: with-objects
    backbone: vit_small_patch16_224.augreg_in21k_ft_in1k
    size: 384
    mode: lora
    epochs: 4
    auxiliary: {head: objects, weight: 0.5, ratio: 1}
student:
  heads: scene
report:
  learning_curve: [0.0625, 0.125, 0.25, 0.5]
