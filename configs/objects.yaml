# A single-label and a multi-label head together, with one small teacher.
preset: fast
data:
  source: ../data/objects/labels.csv
  labels: [scene, objects]
  empty: unknown
teachers:
  - {name: dinov2, backbone: facebook/dinov2-small, size: 168}
student: {epochs: 3, control_rates: [1]}
