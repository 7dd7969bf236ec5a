//! LoRA on a base model that has never seen the tokens of its chat template.

use std::path::Path;

use rushlight::nn::{Lora, Module};
use rushlight::optim::AdamW;
use rushlight::{DType, Result, Tensor};
use rushlight_models::testing::edit_json;
use rushlight_models::{CausalLm, ModelConfig, ModelFiles, Tokenizer};
use serde_json::{Value, json};

use crate::folders::{WEIGHTS, read, write};
use crate::{Tiny, cpu, largest_difference, row};

const WIDTH: usize = 32;
const START: u32 = 262;
const END: u32 = 263;
/// The two above, and then rows that no token has.
const UNTRAINED: std::ops::Range<usize> = 262..282;
const CHAT: [u32; 7] = [START, 70, 71, END, START, 72, END];
const ANSWER_START: usize = 5;

fn base(is_tied: bool, row_of: impl Fn(usize, &[f32]) -> Vec<f32>) -> Tiny {
    let tiny = Tiny::llama(json!({
        "vocab_size": UNTRAINED.end, "hidden_size": WIDTH, "tie_word_embeddings": is_tied,
    }));
    let token = |text| {
        json!({"content": text, "special": true, "single_word": false, "lstrip": false,
            "rstrip": false, "normalized": false})
    };
    let added = json!({"262": token("<|im_start|>"), "263": token("<|im_end|>")});
    edit_json(&tiny.path("tokenizer_config.json"), json!({"added_tokens_decoder": added}));
    let mut stored = read(&tiny);
    for (_, _, bytes) in stored.values_mut().filter(|it| it.1[0] == UNTRAINED.end) {
        let table: Vec<_> = bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)).collect();
        bytes.truncate(4 * WIDTH * UNTRAINED.start);
        bytes.extend(UNTRAINED.flat_map(|id| row_of(id, &table)).flat_map(f32::to_le_bytes));
    }
    write(&tiny, WEIGHTS, &stored);
    tiny
}

fn own_row(id: usize, table: &[f32]) -> Vec<f32> {
    table[id * WIDTH..][..WIDTH].to_vec()
}

fn nearly_equal(id: usize, table: &[f32]) -> Vec<f32> {
    let shared = own_row(UNTRAINED.start, table).into_iter();
    shared.zip(own_row(id, table)).map(|(shared, own)| shared + own / 1000.0).collect()
}

fn with_lora(folder: &Path, lora: Lora, dtype: DType, chat: &[u32]) -> Result<CausalLm> {
    let files = ModelFiles::folder(folder)?;
    let data = chat.iter().enumerate().map(|(place, &id)| (id, place >= ANSWER_START));
    let config = ModelConfig::load(&files)?.lora(lora).weights_dtype(dtype);
    CausalLm::load(&config.learn_tokens(&Tokenizer::load(&files)?, data), &files, &cpu())
}

fn logits(model: &CausalLm) -> Tensor {
    model.forward(&row(&CHAT.map(i64::from)[..CHAT.len() - 1], model)).to(DType::F32)
}

fn loss(model: &CausalLm) -> Tensor {
    let answer = logits(model).narrow(1, ANSWER_START - 1, CHAT.len() - ANSWER_START);
    answer.cross_entropy(&row(&CHAT.map(i64::from)[ANSWER_START..], model))
}

fn train(model: &CausalLm) -> Result<()> {
    let mut optimizer = AdamW::new(model)?.lr(0.02);
    for _ in 0..40 {
        model.device().step(|| optimizer.step(loss(model).backward()))?;
    }
    Ok(())
}

fn chance_to_stop(model: &CausalLm) -> Result<f32> {
    let chances = logits(model).narrow(1, CHAT.len() - 2, 1).softmax(-1).to_vec::<f32>()?;
    Ok(chances[END as usize])
}

fn trained_rows(model: &CausalLm) -> Value {
    model.config().describe()["lora"]["rows"].clone()
}

#[test]
fn a_base_model_learns_to_stop_and_so_do_its_saved_forms() -> Result<()> {
    for (is_tied, dtype) in [(true, DType::F32), (true, DType::BF16), (false, DType::BF16)] {
        let tiny = base(is_tied, nearly_equal);
        let without_rows = with_lora(&tiny.path(""), Lora::new(4), dtype, &[])?;
        let model = with_lora(&tiny.path(""), Lora::new(4), dtype, &CHAT)?;
        assert_eq!(logits(&model).to_bytes()?, logits(&without_rows).to_bytes()?);
        train(&without_rows)?;
        assert!(chance_to_stop(&without_rows)? < 0.06);
        train(&model)?;
        assert!(chance_to_stop(&model)? > 0.95, "{}", chance_to_stop(&model)?);

        model.save(&tiny.tokenizer(), tiny.beside("merged"))?;
        model.save_adapter(&tiny.tokenizer(), tiny.beside("adapter"))?;
        let [merged, opened] = ["merged", "adapter"].map(|name| {
            let files = ModelFiles::folder(tiny.beside(name)).unwrap();
            let config = ModelConfig::load(&files).unwrap().weights_dtype(dtype);
            CausalLm::load(&config, &files, &cpu()).unwrap()
        });
        assert!(chance_to_stop(&merged)? > 0.95);
        assert_eq!(logits(&opened).to_bytes()?, logits(&merged).to_bytes()?);
        let continued = with_lora(&tiny.beside("adapter"), Lora::new(4), dtype, &[])?;
        assert_eq!(logits(&continued).to_bytes()?, logits(&model).to_bytes()?);
        assert_eq!(trained_rows(&continued), trained_rows(&model));
        if dtype == DType::F32 {
            let [merged, tuned] = [&merged, &model].map(|it| logits(it).to_vec().unwrap());
            assert!(largest_difference(&merged, &tuned) < 1e-4);
        }
    }
    Ok(())
}

#[test]
fn only_the_untrained_rows_that_the_data_needs_are_trained() -> Result<()> {
    let rows = |tiny: Tiny, lora: Lora, chat: &[u32]| {
        trained_rows(&with_lora(&tiny.path(""), lora, DType::F32, chat).unwrap())
    };
    let usual = || Lora::new(2);
    assert_eq!(rows(base(false, own_row), usual(), &CHAT), Value::Null);
    assert_eq!(rows(base(true, nearly_equal), usual(), &[70, 261]), Value::Null);
    assert_eq!(
        rows(base(true, nearly_equal), usual(), &CHAT),
        json!({"embed_tokens": [START, END]})
    );
    assert_eq!(
        rows(base(false, nearly_equal), usual(), &CHAT),
        json!({"embed_tokens": [START, END], "lm_head": [END]})
    );
    assert_eq!(
        rows(base(false, nearly_equal), usual().targets(["lm_head"]), &CHAT),
        json!({"embed_tokens": [START, END]})
    );

    // A single new row has no twin. It starts as zero or as the mean.
    let zero = |_: &[f32]| vec![0f32; WIDTH];
    let mean = |table: &[f32]| {
        let sum = |column: usize| table[column..].iter().step_by(WIDTH).sum::<f32>();
        Vec::from_iter((0..WIDTH).map(|column| sum(column) / UNTRAINED.end as f32))
    };
    for new_row in [zero as fn(&[f32]) -> Vec<f32>, mean] {
        let tiny = base(
            true,
            |id, table| if id == END as usize { new_row(table) } else { own_row(id, table) },
        );
        assert_eq!(rows(tiny, usual(), &CHAT), json!({"embed_tokens": [END]}));
    }
    Ok(())
}

#[test]
fn an_adapter_that_is_continued_keeps_its_rows_and_gains_those_that_it_lacks() -> Result<()> {
    let tiny = base(true, nearly_equal);
    let first = with_lora(&tiny.path(""), Lora::new(2), DType::F32, &[END])?;
    train(&first)?;
    first.save_adapter(&tiny.tokenizer(), tiny.beside("adapter"))?;
    let second = with_lora(&tiny.beside("adapter"), Lora::new(2), DType::F32, &CHAT)?;
    assert_eq!(trained_rows(&second), json!({"embed_tokens": [END, START]}));
    assert!(largest_difference(&logits(&second).to_vec()?, &logits(&first).to_vec()?) < 1e-5);
    Ok(())
}

#[test]
fn trained_rows_get_the_gradients_that_the_whole_table_would() -> Result<()> {
    for is_tied in [true, false] {
        let tiny = base(is_tied, nearly_equal);
        let model = with_lora(&tiny.path(""), Lora::new(2), DType::F32, &CHAT)?;
        for (_, parameter) in model.trainable()?.named_parameters()? {
            parameter.assign(&(Tensor::randn(parameter.shape(), model.device()) * 0.1));
        }
        model.save(&tiny.tokenizer(), tiny.beside("merged"))?;
        let files = ModelFiles::folder(tiny.beside("merged"))?;
        let whole = CausalLm::load(&ModelConfig::load(&files)?, &files, &cpu())?;
        let gradient = |model: &CausalLm, name: &str| {
            let parameters = model.named_parameters().unwrap();
            let (_, parameter) = parameters.iter().find(|(it, _)| it.ends_with(name)).unwrap();
            loss(model).backward().get(parameter).unwrap().to_vec::<f32>().unwrap()
        };
        for (table, ids) in trained_rows(&model).as_object().unwrap() {
            let all = gradient(&whole, &format!("{table}.weight"));
            let ids = ids.as_array().unwrap().iter().map(|id| id.as_u64().unwrap() as usize);
            let expected: Vec<_> = ids.flat_map(|id| own_row(id, &all)).collect();
            let found = gradient(&model, &format!("{table}.token_adapter.trainable_tokens_delta"));
            // At this width, the parameter holds an eighth of each row.
            let found = Vec::from_iter(found.iter().map(|gradient| gradient / 8.0));
            assert!(expected.iter().any(|it| it.abs() > 0.1));
            assert!(largest_difference(&found, &expected) < 1e-4, "{table}");
        }
    }
    Ok(())
}
