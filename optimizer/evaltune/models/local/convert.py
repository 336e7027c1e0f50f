"""Writes a hub model's safetensors as GGUF: Llama for chat, BERT for embeddings."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from evaltune.errors import InputError

SETTINGS_FILES = ["*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.*", "modules.json"]

Json = dict[str, Any]
Tensor = NDArray[np.float32]


def converter(repo: str, folder: Path, *, embeddings: bool) -> Callable[[list[Path], Path], None]:
    """The function that writes this model's shards to a file.

    A model that would load but answer wrongly, such as one with another tokenizer, is refused.
    """
    config, tokenizer = _read(folder / "config.json"), _read(folder / "tokenizer.json")
    obstacle = _bert_obstacle(folder, config, tokenizer) if embeddings else _llama_obstacle(config, tokenizer)
    if obstacle:
        kind = "an embedding" if embeddings else "a chat"
        raise InputError(
            f"{repo} cannot be converted to {kind} model, because {obstacle}. Name a repo with GGUF files "
            f"of {kind} model (such names often end in -GGUF), or the path of a .gguf file."
        )
    return partial(_write_bert if embeddings else _write_llama, folder, config, tokenizer)


def _llama_obstacle(config: Json, tokenizer: Json) -> str | None:
    if config.get("model_type") != "llama":
        return f"its architecture is {config.get('model_type')}, not llama"
    if _rope(config).get("rope_type", "default") != "default" or config.get("rope_scaling"):
        return "it scales its position encoding"
    if "quantization_config" in config:
        return "its weights are already quantized"
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    if [step["type"] for step in steps] != ["Digits", "ByteLevel"]:
        return "its tokenizer is not of the SmolLM family"
    return None


def _bert_obstacle(folder: Path, config: Json, tokenizer: Json) -> str | None:
    if config.get("model_type") != "bert":
        return f"its architecture is {config.get('model_type')}, not bert"
    if tokenizer["model"].get("type") != "WordPiece" or not tokenizer["normalizer"].get("lowercase"):
        return "its tokenizer is not lower-case WordPiece"
    if _pooling(folder) is None or "Dense" in (folder / "modules.json").read_text("utf-8"):
        return "it is not a sentence-transformers model that ends in mean or CLS pooling"
    return None


def _write_llama(folder: Path, config: Json, tokenizer: Json, shards: list[Path], target: Path) -> None:
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads", heads)
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    writer = _writer(target, "llama", config)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(_rope(config).get("rope_theta", 10_000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    _add_tokens(writer, config, tokenizer, spell=str)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    for name, tensor in _tensors(shards, gguf.MODEL_ARCH.LLAMA, config):
        if ".attn_q." in name or ".attn_k." in name:
            # The hub rotates a head's two halves against each other; llama.cpp rotates neighbours.
            halves = tensor.reshape(-1, 2, head_size // 2, *tensor.shape[1:])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        if tensor.ndim == 2 and tensor.shape[1] % 32 == 0:
            q8 = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(tensor, q8), raw_dtype=q8)
        else:
            writer.add_tensor(name, tensor)
    _finish(writer)


def _write_bert(folder: Path, config: Json, tokenizer: Json, shards: list[Path], target: Path) -> None:
    writer = _writer(target, "bert", config)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(_pooling(folder))
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_tokenizer_model("bert")
    # WordPiece marks the pieces that continue a word; llama.cpp marks those that begin one.
    _add_tokens(writer, config, tokenizer, spell=lambda piece: piece[2:] if piece[:2] == "##" else f"▁{piece}")
    gguf.SpecialVocab(folder).add_to_gguf(writer, quiet=True)
    for name, tensor in _tensors(shards, gguf.MODEL_ARCH.BERT, config):
        writer.add_tensor(name, tensor)
    _finish(writer)


def _writer(target: Path, architecture: str, config: Json) -> Any:
    writer = gguf.GGUFWriter(target, architecture)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    return writer


def _add_tokens(writer: Any, config: Json, tokenizer: Json, spell: Callable[[str], str]) -> None:
    kinds = gguf.TokenType
    known = {index: (spell(text), kinds.NORMAL) for text, index in tokenizer["model"]["vocab"].items()}
    for token in tokenizer["added_tokens"]:
        known[token["id"]] = (token["content"], kinds.CONTROL if token["special"] else kinds.USER_DEFINED)
    tokens = [known.get(index, (f"[PAD{index}]", kinds.UNUSED)) for index in range(config["vocab_size"])]
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])


def _tensors(shards: list[Path], architecture: Any, config: Json) -> Iterator[tuple[str, Tensor]]:
    """Each weight under its GGUF name, as 32-bit floats."""
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for shard in shards:
        for hub_name, stored in gguf.utility.SafetensorsLocal(shard).tensors.items():
            if re.search(r"position_ids|inv_freq|pooler\.", hub_name):
                continue
            name = names.get_name(hub_name.removeprefix("bert."), try_suffixes=(".weight", ".bias"))
            if name is None:
                raise InputError(f"{shard} holds an unknown weight, {hub_name}. Name a GGUF build of this model.")
            values = gguf.dequantize(np.asarray(stored.mmap_bytes()), gguf.GGMLQuantizationType[stored.dtype])
            yield name, values.reshape(stored.shape)


def _finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _pooling(folder: Path) -> Any:
    path = folder / "1_Pooling" / "config.json"
    settings = _read(path) if path.exists() else {}
    modes = tuple(key for key, value in settings.items() if key.startswith("pooling_mode") and value)
    known: dict[tuple[str, ...], Any] = {
        ("pooling_mode_mean_tokens",): gguf.PoolingType.MEAN,
        ("pooling_mode_cls_token",): gguf.PoolingType.CLS,
    }
    return known.get(modes)


def _rope(config: Json) -> Json:
    """Newer hub configs nest these settings; older ones keep them at the top."""
    return config.get("rope_parameters") or config


def _read(path: Path) -> Json:
    settings: Json = json.loads(path.read_bytes())
    return settings
