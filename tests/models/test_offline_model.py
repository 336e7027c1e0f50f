"""A model that another program left in the hub's cache needs no network."""

import pytest

from evaltune.errors import EvaltuneError

hub = pytest.importorskip("huggingface_hub")
weights = pytest.importorskip("evaltune.models.local.weights")


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub, "cached_assets_path", lambda *_, **__: tmp_path)
    repo = tmp_path / "hub" / "models--owner--repo"
    folder = repo / "snapshots" / ("a" * 40)
    folder.mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(folder.name)
    return folder


@pytest.mark.parametrize("name", ["owner/repo", "owner/repo:m-Q8_0.gguf"])
def test_a_gguf_file_is_found(snapshot, name):
    (snapshot / "m-Q8_0.gguf").write_bytes(b"GGUF weights")
    assert weights.find_weights(name, print, embeddings=False).read_bytes() == b"GGUF weights"


def test_safetensors_are_converted_once_all_shards_are_there(snapshot, monkeypatch):
    def converter(repo, folder, embeddings):
        assert folder == snapshot
        return lambda shards, target: target.write_text("".join(shard.read_text() for shard in shards))

    monkeypatch.setattr(weights.convert, "converter", converter)
    for name in ("config.json", "tokenizer.json", "model-00001-of-00002.safetensors"):
        (snapshot / name).write_text("one")
    with pytest.raises(EvaltuneError, match="needs the network"):
        weights.find_weights("owner/repo", print, embeddings=False)
    (snapshot / "model-00002-of-00002.safetensors").write_text("two")
    assert weights.find_weights("owner/repo", print, embeddings=False).read_text() == "onetwo"
