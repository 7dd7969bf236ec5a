"""The configs, texts and chats that check_models.py and check_families.py try."""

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


def wrapped(model_type: str, text: dict[str, Any], **towers: Any) -> dict[str, Any]:
    ties = {"tie_word_embeddings": text.get("tie_word_embeddings", True)}
    return {"model_type": model_type, "text_config": text, "vision_config": TOWER} | ties | towers


FACTORS = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 3.0, 5.0]}
WINDOWED = LLAMA | {"sliding_window": 5, "head_dim": 16, "attention_bias": True}
GEMMA3 = WINDOWED | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 11,
    "rope_theta": 100.0,
    "rope_local_base_freq": 10.0,
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
}
GEMMA4 = WINDOWED | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 6,
    "layer_types": 3 * ["sliding_attention", "full_attention"],
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": 50,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 3.0,
}
UNIFIED = WINDOWED | {
    "model_type": "gemma4_unified_text",
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 3.0,
}
MINISTRAL3 = LLAMA | {
    "model_type": "ministral3",
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 100.0,
        "factor": 16.0,
        "llama_4_scaling_beta": 0.4,
        "original_max_position_embeddings": 4,
    },
}
LFM2 = LLAMA | {
    "model_type": "lfm2",
    "num_hidden_layers": 3,
    "full_attn_idxs": [1],
    "conv_bias": True,
    "block_ff_dim": 50,
    "block_multiple_of": 16,
    "block_ffn_dim_multiplier": 1.3,
}
ROUTED = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN35 = LLAMA | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 16,
    "tie_word_embeddings": False,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 0]},
}
QWEN35_MOE = (
    QWEN35 | ROUTED | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 24}
)
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32}
GEMMA4_MOE = WINDOWED | {
    "model_type": "gemma4_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}
GPT_OSS = WINDOWED | {"model_type": "gpt_oss", "num_local_experts": 6, "num_experts_per_tok": 2}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
}

# A family is one entry here, or more for settings that exclude each other.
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
    "gemma3_text": GEMMA3 | {"final_logit_softcapping": 3.0},
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": UNIFIED,
    "phi3": SIZES
    | ORIGINAL
    | {
        "model_type": "phi3",
        "num_key_value_heads": 2,
        "pad_token_id": 2,
        "sliding_window": 7,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope", **FACTORS},
    },
    "ministral3": MINISTRAL3 | {"sliding_window": 9},
    "ministral3, defaults": LLAMA | {"model_type": "ministral3"},
    "smollm3": WINDOWED
    | {
        "model_type": "smollm3",
        "pad_token_id": 2,
        "mlp_bias": True,
        "use_sliding_window": True,
        "no_rope_layer_interval": 2,
    },
    "granite": LLAMA
    | {
        "model_type": "granite",
        "attention_bias": True,
        "mlp_bias": True,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.2,
        "logits_scaling": 2.5,
    },
    "lfm2": LFM2,
    "qwen3_moe": LLAMA | ROUTED | {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "qwen3_moe, one dense layer, a window": WINDOWED
    | ROUTED
    | {"model_type": "qwen3_moe", "decoder_sparse_step": 2, "use_sliding_window": True},
    "qwen3_moe, most experts idle": LLAMA
    | ROUTED
    | {"model_type": "qwen3_moe", "num_experts": 200},
    "qwen3_moe, all experts chosen": LLAMA | ROUTED | {"model_type": "qwen3_moe", "num_experts": 2},
    "granitemoe": LLAMA
    | {
        "model_type": "granitemoe",
        "num_local_experts": 5,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.2,
    },
    "gpt_oss": GPT_OSS | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},
    "gpt_oss, yarn, a low limit": GPT_OSS | {"swiglu_limit": 0.5},
    "qwen3_5_text": QWEN35,
    "qwen3_5_text, other sizes": QWEN35
    | {"linear_value_head_dim": 6, "linear_conv_kernel_dim": 2, "attention_bias": True},
    "qwen3_5_moe_text": QWEN35_MOE,
    "gemma4_text with experts": GEMMA4_MOE,
    "qwen3_5": wrapped("qwen3_5", QWEN35, vision_config=QWEN_TOWER),
    "qwen3_5_moe": wrapped("qwen3_5_moe", QWEN35_MOE, vision_config=QWEN_TOWER),
    "gemma4 with experts": wrapped("gemma4", GEMMA4_MOE, audio_config=TOWER),
    "gemma3": wrapped("gemma3", GEMMA3),
    "gemma4": wrapped("gemma4", GEMMA4, audio_config=TOWER),
    "gemma4_unified": wrapped(
        "gemma4_unified", UNIFIED, vision_config={"mm_embed_dim": 16, "output_proj_dims": 16}
    ),
    "mistral3": wrapped("mistral3", MINISTRAL3, image_token_index=60),
    "qwen3_vl": wrapped(
        "qwen3_vl",
        LLAMA
        | {
            "model_type": "qwen3_vl_text",
            "tie_word_embeddings": False,
            "attention_bias": True,
            "rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]},
        },
        vision_config=QWEN_TOWER,
    ),
    "lfm2_vl": wrapped("lfm2_vl", LFM2, projector_hidden_size=16),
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
