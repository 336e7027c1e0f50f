"""Writes a hub model's safetensors as GGUF: Llama and SmolLM3 for chat, BERT for embeddings."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from evaltune.errors import InputError

SETTINGS_FILES = ["*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.*", "modules.json"]
_TYPES = gguf.GGMLQuantizationType
# A larger model is stored at 4 bits, since a CPU's speed is set by the bytes that it reads.
_MOST_WEIGHTS_AT_8_BITS = 2 * 10**9
# By architecture: the steps of the hub's pre-tokenizer, and llama.cpp's name for them.
_PRE_TOKENIZERS = {"llama": (["Digits", "ByteLevel"], "smollm"), "smollm3": (["Split", "ByteLevel"], "llama-bpe")}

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
    if config.get("model_type") not in _PRE_TOKENIZERS:
        return f"its architecture is {config.get('model_type')}, not llama or smollm3"
    if any(rotates != bool((layer + 1) % 4) for layer, rotates in enumerate(config.get("no_rope_layers") or ())):
        return "llama.cpp leaves the position encoding out of every fourth layer, and it does not"
    if _rope(config).get("rope_type", "default") != "default" or config.get("rope_scaling"):
        return "it scales its position encoding"
    if "quantization_config" in config:
        return "its weights are already quantized"
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    if [step["type"] for step in steps] != _PRE_TOKENIZERS[config["model_type"]][0]:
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
    writer = _writer(target, config["model_type"], config)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(_rope(config).get("rope_theta", 10_000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRE_TOKENIZERS[config["model_type"]][1])
    _add_tokens(writer, config, tokenizer, spell=str)
    special = gguf.SpecialVocab(folder, load_merges=True)
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)

    weights = dict(_weights(shards, gguf.MODEL_ARCH.LLAMA, config))
    large = sum(math.prod(stored.shape) for stored in weights.values()) > _MOST_WEIGHTS_AT_8_BITS

    def kind_of(name: str, shape: tuple[int, ...]) -> Any:
        if len(shape) != 2 or shape[1] % 32:
            return _TYPES.F32
        # Rounding does most harm in the weights that choose the next token.
        return _TYPES.Q4_0 if large and name.startswith("blk.") else _TYPES.Q8_0

    def arranged(name: str, rows: Tensor) -> Tensor:
        if ".attn_q." not in name and ".attn_k." not in name:
            return rows
        # The hub rotates a head's two halves against each other; llama.cpp rotates neighbours.
        return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    _finish(writer, weights, kind_of, arranged, rows_at_once=16 * head_size)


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
    _finish(writer, dict(_weights(shards, gguf.MODEL_ARCH.BERT, config)))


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


def _weights(shards: list[Path], architecture: Any, config: Json) -> Iterator[tuple[str, Any]]:
    """Each under its GGUF name, and not yet read."""
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for shard in shards:
        for hub_name, stored in gguf.utility.SafetensorsLocal(shard).tensors.items():
            if re.search(r"position_ids|inv_freq|pooler\.", hub_name):
                continue
            name = names.get_name(hub_name.removeprefix("bert."), try_suffixes=(".weight", ".bias"))
            if name is None:
                raise InputError(f"{shard} holds an unknown weight, {hub_name}. Name a GGUF build of this model.")
            yield name, stored


def _finish(
    writer: Any,
    weights: Mapping[str, Any],
    kind_of: Callable[[str, tuple[int, ...]], Any] = lambda *_: _TYPES.F32,
    arranged: Callable[[str, Tensor], Tensor] = lambda _, rows: rows,
    rows_at_once: int = 2048,
) -> None:
    """Converts a few rows at a time and writes each weight at once, so that the model is never in memory."""
    for name, stored in weights.items():
        kind = kind_of(name, stored.shape)
        in_bytes = gguf.quant_shape_to_byte_shape(stored.shape, kind)
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, stored in weights.items():
        rows, parts = np.asarray(stored.mmap_bytes()).reshape(stored.shape[0], -1), []
        for start in range(0, len(rows), rows_at_once):
            values = gguf.dequantize(rows[start : start + rows_at_once], _TYPES[stored.dtype])
            parts.append(
                gguf.quantize(arranged(name, values.reshape(-1, *stored.shape[1:])), kind_of(name, stored.shape))
            )
        writer.write_tensor_data(np.concatenate(parts))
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
