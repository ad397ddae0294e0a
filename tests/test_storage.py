"""An output reaches the disk before it gets its name, and a killed writer's leftovers do not stay."""

import os
import subprocess
import sys

import pytest

from logitsurgery.surgery.io.storage import staged_file, staged_folder

KILLED_WRITER = """
import os, pathlib, sys
from logitsurgery.surgery.io.storage import staged_file
with staged_file(pathlib.Path(sys.argv[1])) as partial:
    partial.write_text("half")
    os._exit(9)
"""


@pytest.mark.parametrize(("staged", "inner"), [(staged_file, "."), (staged_folder, "weights")])
def test_content_is_synced_before_the_rename_and_the_name_after_it(tmp_path, monkeypatch, staged, inner):
    output, has_name_at_sync = tmp_path / "out", {}
    monkeypatch.setattr(os, "fsync", lambda handle: has_name_at_sync.update({os.fstat(handle).st_ino: output.exists()}))
    with staged(output) as partial:
        (partial / inner).write_text("content")
    assert has_name_at_sync[(output / inner).stat().st_ino] is False and has_name_at_sync[tmp_path.stat().st_ino]


def test_a_dead_writers_file_is_cleared_and_a_live_ones_is_not(tmp_path):
    output = tmp_path / "model[1].gguf"
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, output], check=False).returncode == 9
    assert len(os.listdir(tmp_path)) == 1 and not output.exists()
    with staged_file(output) as slow:
        slow.write_text("slow")
        with staged_file(output) as quick:
            quick.write_text("quick")
    assert os.listdir(tmp_path) == [output.name] and output.read_text() == "slow"
