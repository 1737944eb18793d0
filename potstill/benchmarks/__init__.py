"""Measuring a finished model: `evaluate`, `bench`, `profile`, `gate` and `doctor`."""
