"""ONNX in FP32, FP16 and INT8, TensorRT engines, and the model card."""
