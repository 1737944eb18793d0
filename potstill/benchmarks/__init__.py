"""Parity, timing, profiling and the gate."""
