"""Runners, one per backend, and the pipeline from files to labels."""
