# For a GPU with 24 GB or more, and hours to spend.
teachers:
  - {name: siglip, backbone: google/siglip2-so400m-patch14-224, size: 224, mode: lora, epochs: 6, batch_size: 16}
  - {name: dinov2, backbone: facebook/dinov2-large, size: 224, mode: lora, epochs: 6, batch_size: 16}
  - {name: siglip-base, backbone: google/siglip2-base-patch16-224, size: 224, mode: lora, epochs: 6}
  - {name: dinov2-base, backbone: facebook/dinov2-base, size: 336, mode: lora, epochs: 6, batch_size: 16}
student:
  backbone: auto
  size: 168 # For a backbone that you name. Each candidate of the search has its own.
  epochs: 32
  batch_size: 64
  views: 15
