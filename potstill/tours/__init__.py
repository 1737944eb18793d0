"""From the photos of a listing to its rooms."""
