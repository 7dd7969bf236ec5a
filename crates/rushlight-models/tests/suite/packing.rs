//! Packed rows must behave as each row does alone.

use rushlight::DType::{BF16, F32};
use rushlight::nn::{Lora, Module};
use rushlight_models::{Room, Row, Tokens};
use serde_json::json;

use super::*;

/// Two of every three tokens are scored.
fn rows(lengths: &[u32]) -> Vec<Row> {
    let token = |length, at: u32| ((at * 37 + length) % 250, at % 3 != 2);
    let row = |&length: &u32| Row::next_tokens((0..=length).map(|at| token(length, at)));
    lengths.iter().map(row).collect()
}

fn packed(rows: &[Row], model: &CausalLm) -> Tokens {
    let Room { tokens, scored } = Room::of(rows);
    Tokens::pack(rows, Room { tokens: tokens + 5, scored: scored + 9 }, model.device())
}

/// The loss, and then every gradient.
fn results(model: &CausalLm, loss: impl FnOnce() -> Tensor) -> Vec<f32> {
    let parameters = model.trainable().unwrap().named_parameters().unwrap();
    let step = || {
        let loss = loss();
        let gradients = loss.backward();
        let each =
            parameters.iter().map(|(name, it)| gradients.get(it).expect(name).flatten(0, -1));
        Tensor::cat(&Vec::from_iter([loss.unsqueeze(0)].into_iter().chain(each)), 0)
    };
    model.device().step(step).unwrap().to_vec().unwrap()
}

fn loss_alone(row: &Row, model: &CausalLm) -> Tensor {
    let ids = Vec::from_iter(row.ids.iter().map(|&id| i64::from(id)));
    let mut targets = vec![rushlight::IGNORED_LABEL; ids.len()];
    row.scored.iter().for_each(|&(position, target)| targets[position] = target);
    let logits = model.forward(&super::row(&ids, model));
    logits.cross_entropy_per_label(&super::row(&targets, model)).sum()
}

fn families() -> [Tiny; 4] {
    // Only some of the rows are long enough to be stretched.
    let stretched = json!({"rope_type": "dynamic", "factor": 4.0});
    [
        Tiny::new(json!({})),
        Tiny::llama(json!({"model_type": "mistral", "sliding_window": 4})),
        Tiny::llama(json!({"model_type": "qwen3", "pad_token_id": 0})),
        Tiny::llama(json!({"max_position_embeddings": 8, "rope_scaling": stretched})),
    ]
}

#[test]
fn losses_and_gradients_are_those_of_the_rows_alone() {
    let rows = rows(&[7, 1, 19, 12]);
    for (number, tiny) in families().iter().enumerate() {
        let config = tiny.config().dropout(0.0).recompute(number % 2 == 1);
        let config = if number == 2 { config.lora(Lora::new(2)) } else { config };
        let load = |device: &Device| {
            device.seed(1);
            CausalLm::load(&config, &tiny.files(), device).unwrap()
        };
        let model = load(&cpu());
        let alone = || rows.iter().map(|row| loss_alone(row, &model)).reduce(|a, b| a + b).unwrap();
        let expected = results(&model, alone);
        let by_tokens = results(&model, || -model.token_log_probs(&packed(&rows, &model)).sum());
        assert!(largest_difference(&by_tokens, &expected) < 2e-4, "family {number}");
        // Software GPUs compile slowly, so they get one family.
        let devices = if number == 1 { rushlight::testing::devices() } else { vec![cpu()] };
        for device in devices {
            let model = load(&device);
            let summed = results(&model, || model.summed_loss(&packed(&rows, &model)));
            assert!(largest_difference(&summed, &expected) < 2e-4, "family {number} on {device}");
        }
    }
}

#[test]
fn changing_one_row_changes_no_bit_of_another() {
    let (rows, mut changed) = (rows(&[7, 19, 12]), rows(&[7, 19, 12]));
    changed[1].ids.reverse();
    let (first, last) = (rows[0].scored.len(), rows[0].scored.len() + rows[1].scored.len());
    for tiny in families() {
        let model = tiny.load();
        for dtype in [F32, BF16] {
            let [before, after] = [&rows, &changed].map(|rows| {
                let log_probs =
                    model.inference(dtype, || model.token_log_probs(&packed(rows, &model)));
                log_probs.to_vec::<f32>().unwrap()
            });
            assert_eq!((&before[..first], &before[last..]), (&after[..first], &after[last..]));
            assert_ne!(before[first..last], after[first..last]);
        }
    }
}

#[test]
fn log_probabilities_are_the_same_over_several_chunks() {
    // So many tokens that a chunk has 128 rows.
    let settings = json!({"vocab_size": 600_000, "hidden_size": 2, "tie_word_embeddings": true});
    let (model, rows) = (Tiny::llama(settings).load(), rows(&[120, 90]));
    let whole = results(&model, || model.summed_loss(&packed(&rows, &model)) / 100);
    let chunked = results(&model, || model.token_log_probs(&packed(&rows, &model)).sum() / -100);
    assert!(largest_difference(&chunked, &whole) < 1e-4);
}
