"""Tables and folders, splits, and image decoding."""
