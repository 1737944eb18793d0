# For a laptop or a CI machine without a GPU.
teachers:
  - {name: siglip, backbone: google/siglip-base-patch16-224, size: 224, mode: frozen}
  - name: dinov2
    backbone: facebook/dinov2-small
    size: 168
    mode: lora
    lora_blocks: 4
    store_activations: true
    epochs: 2
    batch_size: 16
student:
  backbone: mobilenetv3_large_100.ra_in1k
  size: 144
  epochs: 10
