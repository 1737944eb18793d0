"""The checks that decide whether a model may ship."""
