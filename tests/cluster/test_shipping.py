from pathlib import Path

import pytest

from evaltune_cluster import shipping
from evaltune_cluster.errors import ClusterError
from evaltune_cluster.pool import Folder


def test_programs_stay_executable_and_links_bring_their_content(tmp_path):
    root = tmp_path / "project"
    root.mkdir()
    (root / "agent.sh").touch(0o755)
    (tmp_path / "far.txt").write_text("far")
    (root / "über link.txt").symlink_to(tmp_path / "far.txt")
    copy = shipping.unpack(shipping.pack({"/any/name": Folder(root, root.iterdir)}), tmp_path)["/any/name"]
    assert (copy / "agent.sh").stat().st_mode & 0o100
    assert (copy / "über link.txt").read_text() == "far" and not (copy / "über link.txt").is_symlink()


@pytest.mark.parametrize(
    ("file", "message"), [("big", "largest is .*big"), ("gone", "Cannot read .*gone"), ("../far", "outside")]
)
def test_what_cannot_be_shipped_is_named(tmp_path, file, message):
    root = tmp_path / "project"
    root.mkdir()
    (tmp_path / "far").touch()
    with (root / "big").open("wb") as big:
        big.truncate(shipping.MAX_BYTES + 1)
    with pytest.raises(ClusterError, match=message):
        shipping.pack({"project": Folder(root, lambda: [Path(file)])})
