"""One runner per backend and kind of device."""
