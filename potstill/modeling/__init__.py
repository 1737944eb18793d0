"""The classifier, its losses, and the one training loop."""
