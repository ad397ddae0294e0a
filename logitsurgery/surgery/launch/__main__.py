"""Builds the screens of the GGUF file MODEL into the folder CACHE. An error is printed as one line on stdout.

A running engine adds a third argument, the path of its ggml library.
"""

import os
import sys
from pathlib import Path

from logitsurgery.errors import first_line
from logitsurgery.surgery.io.printable import printable
from logitsurgery.surgery.launch.cache import screens_of

if __name__ == "__main__":
    try:
        model, cache, *ggml = sys.argv[1:]
        if ggml:  # Close the engine's inherited sockets, and leave the CPU to the engine.
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            os.nice(5)
            os.environ["OMP_NUM_THREADS"] = "1"
        screens_of(Path(model), Path(cache), *ggml)
    except (Exception, KeyboardInterrupt) as error:  # The engine starts whatever happens here.
        print(printable(first_line(error)))
        sys.exit(1)
