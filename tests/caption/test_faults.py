"""The worker's faults at every file operation, on a folder of pictures."""

import pytest

from tests.sighted import MUTE, video
from tests.worker.test_faults import FaultyOs, strides, strike_everywhere, use_os  # noqa: F401


@strides(37)
@pytest.mark.parametrize("scenario", ["first run", "redo", "restore", "into another folder", "csv"])
def test_a_fault_at_every_file_operation(gallery, use_os, scenario, stride):  # noqa: F811
    use_os(FaultyOs())
    gallery.put({"a.png": 1, "b/c.png": MUTE, "d.mp4": video(2)})
    flags = ("--max-attempts", 1, "--threads", 1)
    if scenario in ("redo", "restore"):
        gallery.caption(*flags)
        flags += ("--prompt", "Start with B", "--overwrite")
    if scenario in ("into another folder", "csv"):
        flags += ("--save_dir", gallery.path / "out")
    if scenario == "csv":
        flags += ("--video-dir", gallery.path)
    command = gallery.restore if scenario == "restore" else lambda: gallery.caption(*flags)
    strike_everywhere(gallery, use_os, command, stride)
