"""Builds the screens of the GGUF file MODEL into the folder CACHE. What goes wrong is one line on stdout."""

import sys
from pathlib import Path

from logitsurgery.errors import first_line
from logitsurgery.surgery.io.printable import printable
from logitsurgery.surgery.launch.cache import screens_of

if __name__ == "__main__":
    try:
        screens_of(*map(Path, sys.argv[1:]))
    except (Exception, KeyboardInterrupt) as error:  # The engine starts whatever happens here.
        print(printable(first_line(error)))
        sys.exit(1)
