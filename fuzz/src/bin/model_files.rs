//! A model's folder with any JSON for a few of its settings runs or is refused.

#![no_main]

use std::sync::LazyLock;

use rushlight_fuzz::{
    Input, allow, alter, export_gguf, model, pick, read_json, run_model, with_json,
};
use rushlight_models::testing::{FAMILIES, tiny_families};
use serde_json::Value;

const CONFIGS: &str = "gpt2 llama mistral qwen2 qwen3 bert roberta distilbert mpnet modernbert resnet vit \
    gemma3-around-0 gemma4-around-1 gemma4_unified-around-2 mistral3-around-4 lfm2_vl-around-7 \
    qwen3_5_moe-around-11";
const OTHERS: [&str; 10] = [
    "resnet/preprocessor_config.json",
    "vit/preprocessor_config.json",
    "llama/generation_config.json",
    "adapter-of-llama/adapter_config.json",
    "adapter-of-family-8/adapter_config.json",
    "adapter-of-bert/adapter_config.json",
    "adapter-of-llama/base_model.json",
    "adapter-of-bert/labels.json",
    "embedder/modules.json",
    "embedder/1_Pooling/config.json",
];

const OF_CONFIGS: &str = r#"{
    "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16},
    "rope_type": ["default", "linear", "dynamic", "yarn", "longrope", "proportional"], "factor": 2.0, "beta_fast": 32.0,
    "use_sliding_window": true, "max_window_layers": 1, "no_rope_layers": [1, 0], "tie_word_embeddings": true,
    "attention_bias": true, "attn_logit_softcapping": 5.0, "rms_norm_eps": 0.1, "attention_dropout": 0.1,
    "mlp_only_layers": [0], "decoder_sparse_step": 2, "conv_L_cache": 3, "linear_conv_kernel_dim": 4,
    "num_global_key_value_heads": 1, "swiglu_limit": 7.0, "block_ffn_dim_multiplier": 1.0, "dtype": "bfloat16",
    "local_attention": 4, "global_attn_every_n_layers": 2, "relative_attention_num_buckets": 8, "type_vocab_size": 1,
    "num_labels": 3, "problem_type": "regression", "architectures": ["BertForTokenClassification", "LlamaForSequenceClassification"]
}"#;
const OF_OTHERS: &str = r#"{
    "top_k": 2, "top_p": 0.5, "min_p": 0.1, "repetition_penalty": 1.5, "suppress_tokens": [1, 2], "eos_token_id": [3],
    "use_rslora": true, "modules_to_save": ["lm_head"], "trainable_token_indices": [1, 2], "ensure_weight_tying": true,
    "rank_pattern": {".*\\.gate_up_proj": 4}, "alpha_pattern": {".*\\.gate_up_proj": 4}, "revision": "a", "bits": 4,
    "task_type": ["SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION", "CAUSAL_LM"], "reads_pairs": true,
    "problem_type": "regression", "pooling_mode": "cls", "crop_pct": 0.5, "size": {"shortest_edge": 8}
}"#;

static FILES: LazyLock<Vec<String>> = LazyLock::new(|| {
    let families = (0..FAMILIES).map(|number| format!("family-{number}"));
    let models = CONFIGS.split(' ').map(str::to_owned).chain(families);
    models.map(|name| name + "/config.json").chain(OTHERS.map(str::to_owned)).collect()
});

static SPARE: LazyLock<[Value; 2]> = LazyLock::new(|| {
    let mut spare = [OF_CONFIGS, OF_OTHERS].map(|text| text.parse::<Value>().unwrap());
    for family in tiny_families() {
        spare[0].as_object_mut().unwrap().extend(family.as_object().unwrap().clone());
    }
    spare
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [action, bytes @ ..] = bytes else { return };
    let input = &mut Input::new(bytes);
    let file = pick(&FILES, input);
    let (folder, mut settings) = (model(file.split('/').next().unwrap()), read_json(file));
    alter(&mut settings, &SPARE[usize::from(OTHERS.contains(&&**file))], input);
    with_json(file, &settings, || match action % 4 {
        0 => allow(export_gguf(&folder)),
        action => allow(run_model(&folder, action == 1 || file.contains("generation"))),
    });
});
