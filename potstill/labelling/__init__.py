"""Judging labels, and making them where there are none."""
