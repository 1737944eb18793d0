# For one GPU with 16 GB, such as a T4. Different auxiliary heads make the teachers' mistakes differ.
teachers:
  - {name: siglip, backbone: google/siglip2-base-patch16-224, size: 224, mode: lora, epochs: 4}
  - name: dinov2
    backbone: facebook/dinov2-base
    size: 224
    mode: lora
    epochs: 4
    auxiliary: {backbone: vit_small_patch16_224.augreg_in21k, weight: 0.3}
  - name: vit
    backbone: vit_small_patch16_224.augreg_in21k_ft_in1k
    size: 224
    mode: lora
    epochs: 4
    auxiliary: {backbone: google/vit-base-patch16-224, weight: 0.3}
student:
  backbone: auto
  size: 112 # For a backbone that you name. Each candidate of the search has its own.
  epochs: 16
  batch_size: 64
  views: 7
