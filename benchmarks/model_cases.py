"""The configs, texts and chats that check_models.py tries."""

from typing import Any

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
LLAMA = SIZES | {"model_type": "llama", "num_key_value_heads": 2, "head_dim": 8}
ORIGINAL = {"original_max_position_embeddings": 16}


def scaled(kind: str, **scaling: Any) -> dict[str, Any]:
    return LLAMA | {"rope_theta": 100.0, "rope_scaling": {"rope_type": kind, **scaling}}


DECODERS: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2", "vocab_size": 50, "n_embd": 32, "n_layer": 2, "n_head": 4},
    "llama": SIZES | {"model_type": "llama"},
    "llama, tied, with padding": LLAMA | {"tie_word_embeddings": True, "pad_token_id": 2},
    "llama, biases, gelu": LLAMA | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "llama, linear": LLAMA | {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama, dynamic": scaled("dynamic", factor=4.0) | {"max_position_embeddings": 12},
    "llama, llama3": scaled(
        "llama3", factor=8.0, low_freq_factor=0.5, high_freq_factor=2.0, **ORIGINAL
    ),
    "llama, yarn": scaled("yarn", factor=4.0, **ORIGINAL),
    "llama, yarn, tuned": scaled(
        "yarn",
        factor=4.0,
        beta_fast=2.0,
        beta_slow=0.2,
        truncate=False,
        mscale=2.0,
        mscale_all_dim=0.5,
        **ORIGINAL,
    ),
    "llama, longrope": scaled(
        "longrope", short_factor=[1.0, 1.5, 2.0, 2.5], long_factor=[2.0, 3.0, 5.0, 8.0], **ORIGINAL
    ),
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 5, "head_dim": 16},
    "mistral, no window": LLAMA | {"model_type": "mistral", "sliding_window": None},
    "qwen2": LLAMA | {"model_type": "qwen2", "sliding_window": 5, "max_window_layers": 0},
    "qwen2, one window": LLAMA
    | {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
    },
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "qwen3, biases": LLAMA | {"model_type": "qwen3", "attention_bias": True, "rms_norm_eps": 0.01},
}

HEAD = {"id2label": {"0": "a", "1": "b", "2": "c"}, "vocab_size": 50}
ENCODERS: dict[str, dict[str, Any]] = {
    "bert": SIZES | HEAD | {"model_type": "bert"},
    "roberta": SIZES | HEAD | {"model_type": "roberta", "type_vocab_size": 1},
    "distilbert": HEAD
    | {"model_type": "distilbert", "dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4},
    "distilbert, sinusoidal": HEAD
    | {
        "model_type": "distilbert",
        "dim": 32,
        "hidden_dim": 48,
        "n_layers": 1,
        "n_heads": 2,
        "sinusoidal_pos_embds": True,
        "activation": "relu",
    },
}

TABLES = ["embed_tokens", "lm_head"]
TIES = {"ensure_weight_tying": True}
ROWS = "trainable_token_indices"
# Settings of `peft`, each with whether Rushlight refuses them on a model with tied tables.
PEFT_VARIANTS: dict[str, tuple[dict[str, Any], bool]] = {
    "a copy of the embedding": ({"modules_to_save": TABLES[:1]}, False),
    "a copy of the head": ({"modules_to_save": TABLES[1:]}, False),
    "copies of both": ({"modules_to_save": TABLES}, False),
    "a tied copy of the embedding": ({"modules_to_save": TABLES[:1]} | TIES, False),
    "a tied copy of the head": ({"modules_to_save": TABLES[1:]} | TIES, False),
    "LoRA on the embedding": ({"target_modules": TABLES[:1]}, False),
    "LoRA on the head": ({"target_modules": TABLES[1:]}, False),
    "LoRA on both": ({"target_modules": TABLES}, False),
    "tied LoRA": ({"target_modules": TABLES} | TIES, False),
    "LoRA and a copy": ({"target_modules": TABLES[1:], "modules_to_save": TABLES[:1]}, False),
    "rows": ({ROWS: [2, 0]}, False),
    "rows of the head": ({ROWS: {"lm_head": [2]}}, False),
    "the same rows of both": ({ROWS: {"embed_tokens": [2], "lm_head": [2]}}, False),
    "other rows in each": ({ROWS: {"embed_tokens": [2, 0], "lm_head": [1]}}, False),
    "rows and LoRA on the head": ({ROWS: [2], "target_modules": TABLES[1:]}, True),
    "resized": ({}, False),
    "resized, with rows": ({ROWS: [1, 52]}, False),
    "resized, with a copy": ({"modules_to_save": TABLES[:1]}, False),
    "resized, with copies": ({"modules_to_save": TABLES}, False),
    "resized, with LoRA": ({"target_modules": TABLES}, False),
    "all biases": ({"bias": "all"}, False),
    "the biases of adapted layers": ({"bias": "lora_only"}, False),
}

TEXTS = [
    "A rushlight burns for about 20 minutes, and cost nothing but the gathering.",
    "Où est ma CARTE?  🕯 蝋燭\n\n  12345",
    "ok",
]

CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Say yes. "},
        {"role": "assistant", "content": "yes"},
        {"role": "user", "content": "Now in French"},
        {"role": "assistant", "content": " Oui, voilà.\n"},
    ]
}
