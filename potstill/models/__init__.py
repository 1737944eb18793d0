"""Backbones and heads, and the one constructor of a classifier."""
