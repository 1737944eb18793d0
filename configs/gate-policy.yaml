# A policy for the model that configs/houses.yaml trains.
heads:
  room:
    min: {accuracy: 0.95}
    max_drop: {accuracy: 0.02, macro_f1: 0.03}
    max_calibration_error: 0.05
    every_class: {min: {recall: 0.85}}
    classes:
      kitchen: {min: {precision: 0.9}}
speed:
  max_slowdown: 0.1
  max_latency_ms: 20
  latency_percentile: 95
