//! GGUF files and merged folders. `benchmarks/agreement/check_gguf.py` runs such files in llama.cpp.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use half::f16;
use rushlight::nn::{Lora, Module};
use rushlight::{Result, Tensor};
use rushlight_models::testing::{edit_json, tiny_families, wrap};
use rushlight_models::{CausalLm, ExportSettings, ModelFiles, Quant, export};
use serde_json::{Value, json};

use crate::families::with_each;
use crate::{Tiny, assert_fails, cpu, largest_difference, logits, open};

const CHAT_ML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// The keys of a file, and each tensor's sizes, format and the bytes from its start on.
struct Gguf {
    keys: Value,
    tensors: BTreeMap<String, (Vec<usize>, usize, Vec<u8>)>,
}

fn number(bytes: &mut &[u8], size: usize) -> usize {
    bytes.split_off(..size).unwrap().iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte))
}

fn value(bytes: &mut &[u8], kind: usize) -> Value {
    match kind {
        4 | 5 => json!(number(bytes, 4)),
        6 => json!(f32::from_bits(number(bytes, 4) as u32)),
        7 => json!(number(bytes, 1) == 1),
        8 => {
            let length = number(bytes, 8);
            json!(str::from_utf8(bytes.split_off(..length).unwrap()).unwrap())
        }
        _ => {
            let (kind, count) = (number(bytes, 4), number(bytes, 8));
            (0..count).map(|_| value(bytes, kind)).collect()
        }
    }
}

impl Gguf {
    fn read(path: &Path) -> Self {
        let all = fs::read(path).unwrap();
        let rest = &mut all.strip_prefix(b"GGUF\x03\0\0\0").unwrap();
        let (tensors, keys) = (number(rest, 8), number(rest, 8));
        let name = |rest: &mut &[u8]| value(rest, 8).as_str().unwrap().to_owned();
        let keys = Value::from_iter((0..keys).map(|_| {
            let (key, kind) = (name(rest), number(rest, 4));
            (key, value(rest, kind))
        }));
        let records = Vec::from_iter((0..tensors).map(|_| {
            (
                name(rest),
                Vec::from_iter((0..number(rest, 4)).map(|_| number(rest, 8))),
                number(rest, 4),
                number(rest, 8),
            )
        }));
        let data = &all[(all.len() - rest.len()).next_multiple_of(32)..];
        let tensors = records
            .into_iter()
            .map(|(name, sizes, format, at)| (name, (sizes, format, data[at..].to_vec())));
        Self { keys, tensors: tensors.collect() }
    }

    fn values(&self, name: &str) -> Vec<f32> {
        let (sizes, format, bytes) = &self.tensors[name];
        let read = |at: usize| match format {
            0 => f32::from_le_bytes(bytes.as_chunks().0[at]),
            _ => f16::from_le_bytes(bytes.as_chunks().0[at]).to_f32(),
        };
        (0..sizes.iter().product()).map(read).collect()
    }
}

fn write(model: &Path, out: &Path, quant: Option<Quant>) -> Result<Option<PathBuf>> {
    let mut settings = ExportSettings::default();
    settings.quant = quant;
    export(&ModelFiles::folder(model)?, out, settings, |_, _| Ok(()))
}

fn gguf(tiny: &Tiny, quant: Option<Quant>) -> Result<Gguf> {
    let out = tiny.beside("new/model.gguf");
    write(&tiny.path(""), &out, quant).map(|_| Gguf::read(&out))
}

fn weight(model: &CausalLm, name: &str) -> Vec<f32> {
    model
        .named_parameters()
        .unwrap()
        .iter()
        .find(|it| it.0 == name)
        .unwrap()
        .1
        .tensor()
        .to_vec()
        .unwrap()
}

fn edit_tokenizer(tiny: &Tiny, changes: Value) {
    edit_json(&tiny.path("tokenizer.json"), changes);
}

#[test]
fn a_llama_has_its_pairs_side_by_side_and_its_vocabulary_filled_up() {
    let tiny = Tiny::llama(json!({"vocab_size": 270}));
    let (file, model) = (gguf(&tiny, None).unwrap(), tiny.load());
    let ours = weight(&model, "model.layers.1.self_attn.q_proj.weight");
    let paired = [0, 2, 1, 3, 4, 6, 5, 7].map(|row| &ours[8 * row..][..8]).concat();
    assert!(largest_difference(&file.values("blk.1.attn_q.weight"), &paired) < 1e-3);
    assert_eq!(file.tensors["blk.0.ffn_down.weight"].0, [16, 8]);
    assert_eq!(file.keys["tokenizer.ggml.tokens"][269], "[PAD269]");
    for (key, expected) in [
        ("tokenizer.ggml.pre", json!("gpt-2")),
        ("tokenizer.ggml.eos_token_id", json!(261)),
        ("llama.attention.head_count_kv", json!(1)),
    ] {
        assert_eq!(file.keys[key], expected, "{key}");
    }
}

#[test]
fn each_family_has_the_names_and_settings_of_llama_cpp() {
    let expected = [
        ("gemma3.attention.sliding_window_pattern", json!(2), "blk.1.post_ffw_norm.weight"),
        ("gemma4.feed_forward_length", json!([16, 16, 32, 32]), "blk.3.layer_output_scale.weight"),
        ("gemma4.attention.key_length", json!(8), "rope_freqs.weight"),
        ("phi3.rope.dimension_count", json!(2), "rope_factors_long.weight"),
        ("mistral3.attention.temperature_scale", json!(0.5), "output.weight"),
        ("smollm3.block_count", json!(2), "blk.0.ffn_norm.weight"),
        ("granite.logit_scale", json!(2.5), "blk.0.attn_output.weight"),
        ("lfm2.attention.head_count_kv", json!([0, 1]), "blk.0.shortconv.in_proj.weight"),
        ("qwen3moe.expert_feed_forward_length", json!(6), "blk.0.ffn_up_exps.weight"),
        ("granitemoe.expert_used_count", json!(2), "blk.1.ffn_gate_inp.weight"),
        ("gpt-oss.attention.sliding_window", json!(3), "blk.0.ffn_gate_exps.bias"),
        ("qwen35moe.ssm.inner_size", json!(16), "blk.0.ssm_a"),
        ("gemma4.expert_count", json!(5), "blk.0.ffn_down_exps.scale"),
    ];
    for (mut settings, (key, expected, tensor)) in with_each(expected) {
        (settings["no_rope_layer_interval"], settings["conv_bias"]) = (4.into(), false.into());
        let file = gguf(&Tiny::llama(settings), None).unwrap();
        assert!(file.keys[key] == expected && file.tensors.contains_key(tensor), "{key}, {tensor}");
    }
    let mut qwen = tiny_families()[11].clone();
    qwen["head_dim"] = 128.into();
    let sections =
        &gguf(&Tiny::llama(qwen), None).unwrap().keys["qwen35moe.rope.dimension_sections"];
    assert_eq!(*sections, json!([11, 11, 10, 0]));
    let gemma = Tiny::llama(tiny_families()[0].clone());
    wrap(&gemma.path(""), "gemma3");
    let file = gguf(&gemma, None).unwrap();
    assert_eq!(file.values("output_norm.weight"), [1.0; 8]);
    assert_eq!(file.values("blk.0.attn_q_norm.weight"), [(4f64 / 3.0).sqrt() as f32; 4]);
}

#[test]
fn an_adapter_gives_the_weights_of_its_merged_model_also_on_four_bits() {
    for (tiny, tensor) in [
        (Tiny::llama(json!({})), "blk.1.ffn_down.weight"),
        (Tiny::new(json!({})), "blk.1.attn_qkv.weight"),
    ] {
        for has_four_bits in [false, true] {
            let beside = |name: &str| tiny.beside(&format!("{has_four_bits}/{name}"));
            let config = tiny.config().lora(Lora::new(2)).four_bits(has_four_bits);
            let model = CausalLm::load(&config, &tiny.files(), &cpu()).unwrap();
            for (_, factor) in model.trainable().unwrap().named_parameters().unwrap() {
                factor.assign(&(Tensor::randn(factor.shape(), model.device()) * 0.3));
            }
            model.save_adapter(&tiny.tokenizer(), beside("adapter")).unwrap();
            write(&beside("adapter"), &beside("merged"), None).unwrap();
            assert!(
                largest_difference(&logits(&open(beside("merged")).unwrap()), &logits(&model))
                    < 1e-4
            );
            let [streamed, whole] = ["adapter", "merged"].map(|name| {
                let out = beside(&format!("{name}.gguf"));
                write(&beside(name), &out, None).map(|_| Gguf::read(&out).values(tensor)).unwrap()
            });
            assert!(largest_difference(&streamed, &whole) < 3e-3, "{tensor}, {has_four_bits}");
        }
        // Only the last tensor shows that the base is another one.
        fs::write(
            tiny.beside("true/adapter/base_model.json"),
            r#"{"version": 1, "weights_checksum": 1}"#,
        )
        .unwrap();
        assert_fails(
            write(&tiny.beside("true/adapter"), &tiny.beside("none/a.gguf"), None),
            "has other weights",
        );
        assert_eq!(fs::read_dir(tiny.beside("none")).unwrap().count(), 0);
    }
}

#[test]
fn q4_k_m_mixes_formats_as_the_rows_allow() {
    let tiny =
        Tiny::llama(json!({"hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": 4}));
    let file = gguf(&tiny, Some(Quant::Q4_K_M)).unwrap();
    let names = [
        "output",
        "token_embd",
        "output_norm",
        "blk.0.attn_output",
        "blk.1.ffn_down",
        "blk.2.ffn_down",
        "blk.3.attn_v",
    ];
    assert_eq!(
        names.map(|name| file.tensors[&format!("{name}.weight")].1),
        [8, 6, 0, 1, 12, 14, 8]
    );
}

#[test]
fn the_file_and_its_modelfile_have_the_template_and_its_stop() {
    let tiny = Tiny::llama(json!({"vocab_size": 264}));
    let token = |text| json!({"content": text, "special": true, "lstrip": false, "rstrip": false, "normalized": false, "single_word": false});
    let added = json!({"262": token("<|im_start|>"), "263": token("<|im_end|>")});
    let template = format!("say \"\"\"{{{{ '{{{{' }}}}{CHAT_ML}");
    edit_json(
        &tiny.path("tokenizer_config.json"),
        json!({"added_tokens_decoder": added, "chat_template": template}),
    );
    let keys = gguf(&tiny, None).unwrap().keys;
    assert_eq!(
        (&keys["tokenizer.chat_template"], &keys["tokenizer.ggml.eot_token_id"]),
        (&json!(template), &json!(263))
    );
    let modelfile = fs::read_to_string(tiny.beside("new/Modelfile")).unwrap();
    for part in [
        "FROM \"./model.gguf\"\n",
        r#"{{ "say \u0022\u0022\u0022{{<|im_start|>user\n" }}"#,
        "PARAMETER stop \"<|im_end|>\"",
    ] {
        assert!(modelfile.contains(part), "{modelfile}");
    }
    assert_fails(gguf(&tiny, None).map(drop), "it is there already");
    let other = write(&tiny.path(""), &tiny.beside("new/other.gguf"), None).unwrap();
    assert_eq!(other, Some(tiny.beside("new/other.Modelfile")));
    assert_eq!(fs::read_to_string(tiny.beside("new/Modelfile")).unwrap(), modelfile);
}

#[test]
fn what_llama_cpp_would_do_otherwise_is_refused_by_name() {
    let bytes = |add_prefix_space, use_regex| json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": use_regex});
    let split = json!({"type": "Split", "pattern": {"Regex": "[a-z]+"}, "behavior": "Isolated", "invert": false});
    for (changes, name) in [
        (json!({"normalizer": {"type": "Lowercase"}}), "Lowercase"),
        (json!({"pre_tokenizer": bytes(true, true)}), "add_prefix_space"),
        (
            json!({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes(false, false)]}}),
            "[a-z]+",
        ),
        (
            json!({"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "split": false}}),
            "byte_fallback",
        ),
    ] {
        let tiny = Tiny::llama(json!({}));
        edit_tokenizer(&tiny, changes);
        assert_fails(gguf(&tiny, None).map(drop), name);
        assert!(!tiny.beside("new").exists());
    }
    for (tiny, name) in [
        (Tiny::llama(json!({"hidden_act": "gelu"})), "activation gelu"),
        (Tiny::llama(tiny_families()[7].clone()), "conv.bias"),
        (Tiny::llama(json!({"initializer_range": 1e5})), "use --quant bf16"),
        (Tiny::bert(json!({})), "from GGUF"),
    ] {
        assert_fails(gguf(&tiny, None).map(drop), name);
    }
}

#[test]
fn a_window_that_llama_cpp_lacks_is_the_context() {
    let tiny = Tiny::llama(json!({"model_type": "mistral", "sliding_window": 40}));
    assert_eq!(gguf(&tiny, None).unwrap().keys["llama.context_length"], 40);
}
