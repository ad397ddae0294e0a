"""A program written against a release keeps working: no flag, argument, default or JSON key of one may go,
unless the changelog names it.
"""

import re
from pathlib import Path

from tests import surface

PROMISED = (Path(__file__).parent / "stored" / "surface.txt").read_text().splitlines()
REMOVED = re.compile(r"exact.top|candidates|allow_estimates temperature|max.copy.misses defaults|source\.path")


def test_everything_that_was_released_is_still_there(tmp_path):
    assert len(PROMISED) > 500
    gone = set(PROMISED) - set(surface.describe(tmp_path))
    assert sorted(gone) == sorted(filter(REMOVED.search, PROMISED))
