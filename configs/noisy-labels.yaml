# After Ichihara, Okamoto and Shibata (2023): a transport loss under which mistaking a class for a near one costs less.
# `python benchmarks/tables.py` writes the table, with a fifth of its training labels swapped.
preset: balanced
data:
  source: ../runs/tables/places16-swapped.csv
heads:
  scene:
    costs: text
    words:
      kitchen: [kitchen, stove, kitchen cabinets]
      shower: [shower, shower cabin]
teachers:
  - {name: siglip, backbone: google/siglip-base-patch16-224, transport_weight: 0.5}
  - {name: dinov2, backbone: facebook/dinov2-small, size: 224, mode: lora, epochs: 4, transport_weight: 0.5}
student:
  transport_weight: 0.5
