"""`import_model`: a model folder from a classifier that potstill did not train."""
