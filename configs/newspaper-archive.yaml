# After Impresso: a head that depends on another, SigLIP 2 with mean pooling on padded images, several seeds, a final
# refit, and a teacher that plain transformers loads. `python benchmarks/tables.py` writes the table.
preset: balanced
seeds: 3
data:
  source: ../runs/tables/houses-by-place.csv
  labels: [place, room]
  group: listing
  pad: true
heads:
  room: {parent: place, when: inside}
teachers:
  - name: siglip2
    backbone: google/siglip2-base-patch16-224
    pooling: mean
    mode: full
    layer_decay: 0.8
    label_smoothing: 0.1
    balance: loss
    epochs: 4
    save: true
student:
  refit: true
