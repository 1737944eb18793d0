# For one GPU with 16 GB, such as a T4.
teachers:
  - {name: siglip, backbone: google/siglip2-base-patch16-224, size: 224, mode: lora, epochs: 4}
  - {name: dinov2, backbone: facebook/dinov2-base, size: 224, mode: lora, epochs: 4}
  - {name: vit, backbone: vit_small_patch16_224.augreg_in21k_ft_in1k, size: 224, mode: lora, epochs: 4}
student:
  backbone: facebook/dinov2-small
  size: 112
  epochs: 16
  batch_size: 64
  views: 7
