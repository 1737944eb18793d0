"""Distilling the ensemble into one small model."""
