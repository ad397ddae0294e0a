"""A program written against a release keeps working: no flag, argument, default or JSON key of one may go."""

from pathlib import Path

from tests import surface

PROMISED = (Path(__file__).parent / "stored" / "surface.txt").read_text().splitlines()


def test_everything_that_was_released_is_still_there(tmp_path):
    assert len(PROMISED) > 500
    assert sorted(set(PROMISED) - set(surface.describe(tmp_path))) == []
