use std::collections::BTreeSet;

use rushlight::nn::{Module, Stateful};
use rushlight::{Device, Result, Tensor};
use rushlight_models::testing::edit_json;
use rushlight_models::{ModelConfig, ModelFiles, TextBatch, TextClassifier};
use serde_json::json;

use crate::folders::{WEIGHTS, read, write};
use crate::{Tiny, assert_fails, cpu, largest_difference};

pub const ROWS: [&[u32]; 3] = [&[2, 9, 14, 30, 3], &[2, 3], &[2, 40, 41, 3]];

fn load(tiny: &Tiny, config: &ModelConfig, device: &Device) -> Result<TextClassifier> {
    TextClassifier::load(config, &tiny.files(), device)
}

pub fn logits(model: &TextClassifier, rows: &[&[u32]]) -> Vec<f32> {
    model.forward(&TextBatch::new(rows, model.device())).to_vec().unwrap()
}

/// ModernBERT's local layers see less than a row.
fn encoder(family: &str) -> Tiny {
    Tiny::bert(json!({"model_type": family, "hidden_dim": 16, "local_attention": 2}))
}

#[test]
fn a_row_gets_the_same_logits_alone_and_in_a_batch() {
    let long = [7; 40];
    let rows = [ROWS[0], &long, ROWS[1]];
    for family in ["bert", "roberta", "distilbert", "xlm-roberta", "mpnet", "modernbert"] {
        let tiny = encoder(family);
        let model = load(&tiny, &tiny.config(), &cpu()).unwrap();
        let alone: Vec<_> = rows.iter().flat_map(|row| logits(&model, &[row])).collect();
        assert!(largest_difference(&logits(&model, &rows), &alone) < 1e-5, "{family}");
        assert_ne!(alone[..2], alone[2..4]);
    }
}

#[test]
fn each_encoder_counts_its_blocks() {
    for family in ["bert", "distilbert", "mpnet", "modernbert"] {
        assert_eq!(encoder(family).config().blocks(), 2, "{family}");
    }
}

#[test]
fn a_batchs_gradient_is_the_sum_of_its_rows_on_every_device() {
    ["bert", "mpnet", "modernbert"].into_iter().for_each(assert_gradients_add_up);
}

fn assert_gradients_add_up(family: &str) {
    // Enough rows that MPNet takes them in chunks.
    let (tiny, rows) = (encoder(family), ROWS.repeat(6));
    let gradient = |device: &Device, batches: &[&[&[u32]]]| {
        let model = load(&tiny, &tiny.config(), device).unwrap();
        let losses =
            batches.iter().map(|rows| model.forward(&TextBatch::new(rows, device)).square().sum());
        let all = losses.reduce(|sum, loss| sum + loss).unwrap().backward();
        let parameters = model.named_parameters().unwrap();
        let trained = parameters.iter().filter(|(name, _)| !name.starts_with("mpnet.pooler"));
        let flat = trained.map(|(name, it)| all.get(it).expect(name).flatten(0, -1));
        Tensor::cat(&flat.collect::<Vec<_>>(), 0).to_vec::<f32>().unwrap()
    };
    let expected = gradient(&cpu(), &Vec::from_iter(rows.chunks(2)));
    for device in rushlight::testing::devices() {
        assert!(
            largest_difference(&gradient(&device, &[&rows]), &expected) < 1e-4,
            "{family} on {device}"
        );
    }
}

#[test]
fn batches_fall_into_few_sizes_with_little_filler() {
    let device = cpu();
    let positions = |total: usize| TextBatch::new(&[vec![1; total]], &device).count();
    assert!(BTreeSet::from_iter((400..700).map(positions)).len() <= 5);
    assert!((400..700).all(|total| (total..total * 7 / 6).contains(&positions(total))));
}

#[test]
fn older_names_load_with_or_without_the_prefix() {
    let (tiny, device) = (Tiny::bert(json!({})), cpu());
    let expected = logits(&load(&tiny, &tiny.config(), &device).unwrap(), &ROWS);
    let stored = read(&tiny);
    assert!(stored.contains_key("bert.encoder.layer.1.output.LayerNorm.weight"));
    for prefix in ["bert.", ""] {
        let older = stored.iter().map(|(name, tensor)| {
            let name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta");
            (name.replace("bert.", prefix), tensor.clone())
        });
        write(&tiny, WEIGHTS, &older.collect());
        assert_eq!(logits(&load(&tiny, &tiny.config(), &device).unwrap(), &ROWS), expected);
    }
}

#[test]
fn the_head_stays_for_the_same_labels_and_is_new_for_others() {
    let (tiny, device) = (Tiny::bert(json!({})), cpu());
    let state = |config: &ModelConfig| {
        let parameters = load(&tiny, config, &device).unwrap().named_parameters().unwrap();
        parameters.into_iter().map(|(name, it)| (name, it.tensor().to_bytes().unwrap()))
    };
    let changed = |config: &ModelConfig| -> Vec<_> {
        let pairs = state(&tiny.config()).zip(state(config));
        pairs.filter(|(old, new)| old != new).map(|((name, _), _)| name).collect()
    };
    let reordered = tiny.config().labels(["yes", "no"]);
    assert_eq!(reordered.label_names(), ["no", "yes"]);
    assert!(changed(&reordered).is_empty());
    assert_eq!(changed(&tiny.config().labels(["cat", "dog"])), ["classifier.weight"]);

    let names: Vec<_> = (0..12).map(|number| format!("kind {number}")).collect();
    let model = load(&tiny, &tiny.config().labels(&names), &device).unwrap();
    model.save(&tiny.tokenizer(), tiny.beside("tuned")).unwrap();
    let files = ModelFiles::folder(tiny.beside("tuned")).unwrap();
    let config = ModelConfig::load(&files).unwrap();
    assert_eq!(config.label_names(), names);
    let saved = TextClassifier::load(&config, &files, &device).unwrap();
    assert!(saved.state_dict().unwrap() == model.state_dict().unwrap());
}

#[test]
fn a_model_without_a_head_needs_labels() {
    let (tiny, device) = (Tiny::bert(json!({})), cpu());
    let mut stored = read(&tiny);
    stored.retain(|name, _| !name.contains("classifier") && !name.contains("pooler"));
    write(&tiny, WEIGHTS, &stored);
    assert_fails(load(&tiny, &tiny.config(), &device), "classifier.weight is missing");
    edit_json(&tiny.path("config.json"), json!({"architectures": ["BertForMaskedLM"]}));
    assert_fails(load(&tiny, &tiny.config(), &device), "train it on labelled data");
    assert_fails(load(&tiny, &tiny.config().labels(["only"]), &device), "two labels or more");
    let model = load(&tiny, &tiny.config().labels(["a", "b", "c"]), &device).unwrap();
    assert_eq!(logits(&model, &ROWS).len(), 9);
    tiny.assert_refused("a text classifier, not of a language model");
}

#[test]
fn settings_that_are_lacking_are_refused_by_name() {
    for (name, value) in [
        ("position_embedding_type", json!("relative_key")),
        ("is_decoder", json!(true)),
        ("id2label", json!({"0": "no", "2": "yes"})),
    ] {
        let tiny = Tiny::bert(json!({}));
        edit_json(&tiny.path("config.json"), json!({name: value}));
        assert_fails(
            ModelConfig::load(&tiny.files()).and_then(|it| load(&tiny, &it, &cpu())),
            name,
        );
    }
}

#[test]
fn a_cut_text_keeps_its_frame() {
    let tokenizer = Tiny::bert(json!({})).tokenizer();
    assert_eq!(tokenizer.encode_truncated("Ab ç", 5).unwrap(), (vec![2, 4, 7, 8, 3], false));
    assert_eq!(tokenizer.encode_truncated("Ab ç", 4).unwrap(), (vec![2, 4, 7, 3], true));
    assert_eq!(tokenizer.eos_token(), None);
}

#[test]
fn the_longer_text_of_a_pair_is_cut_first() {
    let tokenizer = Tiny::bert(json!({})).tokenizer();
    let pair = |most| {
        let pair = tokenizer.encode_pair("a a a a", "b b", most).unwrap();
        (pair.ids, pair.second_start, pair.was_cut)
    };
    assert_eq!(pair(9), (vec![2, 4, 4, 4, 4, 3, 6, 6, 3], Some(6), false));
    assert_eq!(pair(7), (vec![2, 4, 4, 3, 6, 6, 3], Some(4), true));
    assert_eq!(pair(5), (vec![2, 4, 3, 6, 3], Some(3), true));
}

#[test]
fn every_word_is_scored_at_its_first_piece_in_rows_that_fit() {
    let tokenizer = Tiny::bert(json!({})).tokenizer();
    let rows = tokenizer.encode_words(&["ab", "\u{200b}", "cd"], 5).unwrap();
    let rows = Vec::from_iter(rows.into_iter().map(|row| (row.ids, row.scored)));
    let expected = [(vec![2, 4, 7, 1, 3], vec![(1, 0), (3, 1)]), (vec![2, 8, 11, 3], vec![(1, 2)])];
    assert_eq!(rows, expected);
}

#[test]
fn labels_are_counted_before_they_are_named() {
    let tiny = Tiny::bert(json!({}));
    edit_json(&tiny.path("config.json"), json!({"id2label": null, "num_labels": 1_000_001}));
    let expected = "config.json: num_labels is 1000001, but must be from 1 to 1000000";
    assert_fails(ModelConfig::load(&tiny.files()), expected);
}
