"""Tuning teachers, and choosing the ensemble."""
