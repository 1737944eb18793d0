"""`potstill doctor --selftest`: proving a machine with tiny models, without a network or any data."""
