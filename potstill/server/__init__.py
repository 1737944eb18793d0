"""The HTTP server. It needs no PyTorch."""
