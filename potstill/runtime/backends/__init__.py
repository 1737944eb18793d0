"""The backends. Each is one module here, and one row in `table.py` for each kind of device that it runs on."""
