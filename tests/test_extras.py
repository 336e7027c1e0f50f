"""A missing extra is named with a command that works without a checkout."""

import json
import sys
from pathlib import Path

import pytest

from evaltune.extras import install_advice

GIT = {"url": "https://example.com/evaltune.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
WHEEL = {"url": "file:///wheels/evaltune.whl", "archive_info": {}}


@pytest.mark.parametrize(
    ("origin", "tool", "command"),
    [
        (GIT, False, "pip install 'evaltune[mcp] @ git+https://example.com/evaltune.git@abc'"),
        (WHEEL, True, "uv tool install 'evaltune[mcp] @ file:///wheels/evaltune.whl'"),
        ({"url": "file:///clone", "dir_info": {"editable": True}}, False, "uv sync --extra mcp"),
    ],
)
def test_the_advice_names_the_source_that_evaltune_came_from(origin, tool, command, tmp_path, monkeypatch):
    Path("evaltune-1.dist-info").mkdir()
    Path("evaltune-1.dist-info/direct_url.json").write_text(json.dumps(origin))
    if tool:
        Path("uv-receipt.toml").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))

    assert f"`{command}`" in install_advice("mcp")
