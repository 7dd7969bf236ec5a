use std::collections::BTreeMap;
use std::fs;

use rushlight::DType;
use rushlight::nn::Module;
use rushlight_models::ModelFiles;
use rushlight_models::testing::edit_json;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::{Tiny, assert_fails, logits};

pub const WEIGHTS: &str = "model.safetensors";
const EMBEDDING: &str = "transformer.wte.weight";

type Stored = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

pub fn read(tiny: &Tiny) -> Stored {
    let bytes = fs::read(tiny.path(WEIGHTS)).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    tensors
        .map(|(name, view)| (name, (view.dtype(), view.shape().into(), view.data().into())))
        .collect()
}

pub fn write(tiny: &Tiny, file: &str, stored: &Stored) {
    let views = stored.iter().map(|(name, (dtype, shape, data))| {
        (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
    });
    fs::write(tiny.path(file), safetensors::serialize(views, None).unwrap()).unwrap();
}

#[test]
fn saving_gives_back_the_files_that_were_loaded() {
    let tiny = Tiny::new(json!({"tie_word_embeddings": false, "n_inner": 12, "custom": [1]}));
    let (model, copy) = (tiny.load(), tiny.0.path().join("copy"));
    model.save(&tiny.tokenizer(), &copy).unwrap();
    for file in [WEIGHTS, "config.json", "generation_config.json", "vocab.json", "merges.txt"] {
        assert!(fs::read(copy.join(file)).unwrap() == fs::read(tiny.path(file)).unwrap(), "{file}");
    }

    // A model is never replaced.
    assert_fails(model.save(&tiny.tokenizer(), &copy), &format!("cannot write {}", copy.display()));
    assert_eq!(fs::read_dir(tiny.0.path()).unwrap().count(), 2, "a failed save leaves nothing");
}

#[test]
fn projections_are_stored_input_first() {
    let tiny = Tiny::new(json!({}));
    let name = "transformer.h.0.attn.c_attn.weight";
    let (_, shape, bytes) = &read(&tiny)[name];
    assert_eq!(shape, &[8, 24]);
    let parameters: BTreeMap<_, _> = tiny.load().named_parameters().unwrap().into_iter().collect();
    assert_eq!(&parameters[name].tensor().t().to_bytes().unwrap(), bytes);
}

#[test]
fn the_prefix_is_optional_and_mask_buffers_are_skipped() {
    let tiny = Tiny::new(json!({}));
    let mut stored = read(&tiny);
    let unbiased = logits(&tiny.load());
    stored.get_mut("transformer.h.0.attn.c_attn.bias").unwrap().2 = 0.5f32.to_le_bytes().repeat(24);
    stored.insert(
        "transformer.h.0.attn.bias".into(),
        (Dtype::BOOL, vec![1, 1, 2, 2], vec![1, 0, 1, 1]),
    );
    stored.insert("transformer.h.0.attn.masked_bias".into(), (Dtype::F64, vec![], vec![0; 8]));
    write(&tiny, WEIGHTS, &stored);
    let prefixed = logits(&tiny.load());
    assert_ne!(prefixed, unbiased);

    let bare = stored.into_iter().map(|(name, tensor)| (name.replace("transformer.", ""), tensor));
    write(&tiny, WEIGHTS, &bare.collect());
    assert_eq!(logits(&tiny.load()), prefixed);
}

#[test]
fn a_tied_head_is_one_parameter_under_either_name_and_an_untied_one_must_be_stored() {
    let tiny = Tiny::new(json!({}));
    let (mut stored, expected) = (read(&tiny), logits(&tiny.load()));
    assert_eq!(tiny.load().num_parameters().unwrap(), 4112);
    edit_json(&tiny.path("config.json"), json!({"tie_word_embeddings": false}));
    tiny.assert_refused("lm_head.weight is missing");
    edit_json(&tiny.path("config.json"), json!({"tie_word_embeddings": true}));

    stored.insert("lm_head.weight".into(), stored[EMBEDDING].clone());
    write(&tiny, WEIGHTS, &stored);
    assert_eq!(logits(&tiny.load()), expected);

    stored.get_mut(EMBEDDING).unwrap().2[0] ^= 1;
    write(&tiny, WEIGHTS, &stored);
    tiny.assert_refused("tie_word_embeddings");

    stored.remove(EMBEDDING);
    write(&tiny, WEIGHTS, &stored);
    assert_eq!(logits(&tiny.load()), expected);
}

#[test]
fn shards_load_but_only_from_the_models_own_folder() {
    let tiny = Tiny::new(json!({}));
    let (mut first, expected) = (read(&tiny), logits(&tiny.load()));
    let second = first.split_off("transformer.h.1");
    fs::remove_file(tiny.path(WEIGHTS)).unwrap();
    write(&tiny, "a.safetensors", &first);
    write(&tiny, "b.safetensors", &second);
    let index = |other: &str| {
        let shards = [(&first, "a.safetensors"), (&second, other)];
        let map: BTreeMap<_, _> = shards
            .iter()
            .flat_map(|(stored, file)| stored.keys().map(move |name| (name, file)))
            .collect();
        fs::write(
            tiny.path("model.safetensors.index.json"),
            json!({"weight_map": map}).to_string(),
        )
        .unwrap();
    };
    index("b.safetensors");
    assert_eq!(logits(&tiny.load()), expected);

    for outside in
        ["../model/b.safetensors", tiny.path("b.safetensors").to_str().unwrap(), "..\\b", ".."]
    {
        index(outside);
        tiny.assert_refused("not a file of the model's own folder");
    }
    index("c.safetensors");
    tiny.assert_refused("has no c.safetensors");
}

#[test]
fn sizes_are_checked_before_anything_is_allocated() {
    let tiny = Tiny::new(json!({}));
    edit_json(&tiny.path("config.json"), json!({"vocab_size": 1 << 24, "n_embd": 1 << 20}));
    tiny.assert_refused("wte.weight has the shape [262, 8] instead of [16777216, 1048576]");

    let header =
        json!({"x": {"dtype": "U8", "shape": [1u64 << 50], "data_offsets": [0, 1u64 << 50]}})
            .to_string();
    for claimed in [header.len() as u64, u64::MAX] {
        fs::write(tiny.path(WEIGHTS), [&claimed.to_le_bytes(), header.as_bytes()].concat())
            .unwrap();
        tiny.assert_refused("truncated");
    }
}

#[test]
fn a_file_that_is_read_whole_is_measured_first() {
    let tiny = Tiny::new(json!({}));
    let (mut tokenizer, path) = (tiny.tokenizer(), tiny.beside("run.json"));
    fs::File::create(&path).unwrap().set_len((256 << 20) + 1).unwrap();
    let expected = "run.json: it must be a file of at most 256 MiB";
    assert_fails(ModelFiles::folder(tiny.beside("")), expected);
    assert_fails(tokenizer.use_chat_template(&path), expected);
}

#[test]
fn the_stored_type_is_dtype_then_torch_dtype_then_the_weights() {
    let tiny = Tiny::new(json!({}));
    let mut stored = read(&tiny);
    for (dtype, _, data) in stored.values_mut() {
        (*dtype, *data) =
            (Dtype::BF16, data.chunks(4).flat_map(|value| [value[2], value[3]]).collect());
    }
    write(&tiny, WEIGHTS, &stored);
    for (dtype, torch_dtype, expected) in [
        (json!("float16"), Value::Null, DType::F16),
        (Value::Null, json!("float16"), DType::F16),
        (Value::Null, Value::Null, DType::BF16),
        (json!("bfloat16"), json!("float16"), DType::BF16),
    ] {
        edit_json(&tiny.path("config.json"), json!({"dtype": dtype, "torch_dtype": torch_dtype}));
        assert_eq!(tiny.load().stored_dtype(), expected);
    }

    let copy = tiny.0.path().join("copy");
    tiny.load().save(&tiny.tokenizer(), &copy).unwrap();
    let config: Value =
        serde_json::from_slice(&fs::read(copy.join("config.json")).unwrap()).unwrap();
    assert_eq!([&config["dtype"], &config["torch_dtype"]], ["float32"; 2]);
}
