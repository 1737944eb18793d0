# For a laptop or a CI machine without a GPU.
teachers:
  - {name: siglip, backbone: google/siglip-base-patch16-224, size: 224, mode: frozen, on_demand: true}
  - name: dinov2
    backbone: facebook/dinov2-small
    size: 168
    mode: lora
    tune_on_demand: true
    lora_blocks: 4
    store_activations: true
    epochs: 2
    batch_size: 16
student:
  backbone: auto
  size: 144 # For a backbone that you name. Each candidate of the search has its own.
  epochs: 10
