"""What `import potstill` offers. The command line is a thin layer over these functions."""

import os

PathLike = str | os.PathLike[str]
