use std::ops::ControlFlow;

use rushlight::nn::Module;
use rushlight::{DType, Tensor};
use rushlight_models::random::random;
use rushlight_models::testing::edit_json;
use rushlight_models::{CausalLm, GenerateSettings, Generated, Stop};
use serde_json::json;

use crate::{IDS, Tiny, assert_fails, largest_difference, logits, row};

fn generate(model: &CausalLm, max_tokens: usize, temperature: f64, seed: u64) -> Generated {
    let mut settings = GenerateSettings::default();
    (settings.max_tokens, settings.temperature, settings.seed) = (max_tokens, temperature, seed);
    model.generate(&[5, 200], &settings).unwrap()
}

#[test]
fn cached_logits_equal_those_of_a_full_pass() {
    let tiny = Tiny::new(json!({}));
    for device in rushlight::testing::devices() {
        let model = tiny.load_on(&device).unwrap();
        let full = logits(&model);
        let full: Vec<_> = full.chunks(model.config().vocabulary_size()).collect();
        let mut cache = model.kv_cache(9, DType::F32).unwrap();
        for span in [0..2, 2..3, 3..5, 5..6] {
            let next = model.next_logits(&IDS.map(|id| id as u32)[span.clone()], &mut cache);
            let difference = largest_difference(&next.to_vec().unwrap(), full[span.end - 1]);
            assert!(difference < 1e-5, "{span:?}: {difference}");
        }
    }
}

#[test]
fn greedy_tokens_are_the_likeliest_and_decoding_replays_one_plan() {
    let tiny = Tiny::new(json!({"eos_token_id": null}));
    let [model, brief] = [tiny.load(), tiny.load()];
    let generated = generate(&model, 20, 0.0, 0);
    generate(&brief, 2, 0.0, 0);
    assert_eq!(model.device().stats().plan_misses(), brief.device().stats().plan_misses());
    assert_eq!((generated.tokens.len(), generated.stop), (20, Stop::MaxTokens));

    let ids: Vec<i64> = [5, 200].iter().chain(&generated.tokens).map(|&id| id.into()).collect();
    let likeliest = model.forward(&row(&ids, &model)).argmax(-1, false).to_vec::<i64>().unwrap();
    assert_eq!(likeliest[1..21], ids[2..]);
}

#[test]
fn a_seed_fixes_the_sample_and_leaves_the_device_alone() {
    let model = Tiny::new(json!({})).load();
    let before = model.device().random_state();
    let [first, again, other] = [1, 1, 2].map(|seed| generate(&model, 8, 1.0, seed).tokens);
    assert_eq!(first, again);
    assert_ne!(first, other);
    assert_eq!(model.device().random_state(), before);
}

#[test]
fn generation_ends_at_a_stop_token_or_the_contexts_end() {
    let tiny = Tiny::new(json!({"eos_token_id": null}));
    let whole = generate(&tiny.load(), usize::MAX, 1.0, 0);
    assert_eq!((whole.tokens.len(), whole.stop), (31, Stop::ContextFull));

    edit_json(
        &tiny.path("generation_config.json"),
        json!({"eos_token_id": [9999, whole.tokens[3]]}),
    );
    let stopped = generate(&tiny.load(), usize::MAX, 1.0, 0);
    assert_eq!((&stopped.tokens[..], stopped.stop), (&whole.tokens[..3], Stop::EndToken));
}

#[test]
fn tokens_stream_as_they_come_until_the_caller_stops() {
    let model = Tiny::llama(json!({"eos_token_id": null})).load();
    let whole = generate(&model, 12, 0.7, 0);
    let misses = model.device().stats().plan_misses();
    let mut streamed = Vec::new();
    let mut settings = GenerateSettings::default();
    settings.max_tokens = 30;
    let stopped = model.generate_streaming(&[5, 200], &settings, |token| {
        streamed.push(token);
        if streamed.len() < 12 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    assert_eq!((streamed, stopped.unwrap().stop), (whole.tokens, Stop::Interrupted));
    assert_eq!(model.device().stats().plan_misses(), misses);
}

#[test]
fn the_models_own_settings_apply_or_are_refused() {
    let tiny = Tiny::new(json!({"eos_token_id": null}));
    edit_json(&tiny.path("generation_config.json"), json!({"top_k": 1, "num_beams": 1}));
    let model = tiny.load();
    assert_eq!(generate(&model, 6, 5.0, 0).tokens, generate(&model, 6, 0.0, 0).tokens);
    edit_json(&tiny.path("generation_config.json"), json!({"typical_p": 0.1}));
    assert_eq!(generate(&tiny.load(), 6, 0.0, 0).tokens.len(), 6);
    assert_fails(tiny.load().generate(&[5], &GenerateSettings::default()), "typical_p");
    edit_json(&tiny.path("generation_config.json"), json!({"no_repeat_ngram_size": 3}));
    assert_fails(tiny.load().generate(&[5], &GenerateSettings::default()), "no_repeat_ngram_size");
}

/// Seeded prompts of 1 to 30 tokens.
fn prompts(count: u64) -> Vec<Vec<u32>> {
    let prompt = |row| (0..=random(1, row) % 30).map(|at| random(row, at) as u32 % 200).collect();
    (0..count).map(prompt).collect()
}

fn generate_all(
    model: &CausalLm,
    prompts: &[Vec<u32>],
    settings: &GenerateSettings,
) -> Vec<(Vec<u32>, Stop)> {
    let mut all = Vec::new();
    let take = |number, Generated { tokens, stop, .. }| {
        assert_eq!(number, all.len());
        all.push((tokens, stop));
        Ok(())
    };
    model.generate_all(prompts, settings, |_, _| ControlFlow::Continue(()), take).unwrap();
    all
}

#[test]
fn each_row_of_a_batch_gets_the_tokens_that_it_gets_alone() {
    let ends = json!(Vec::from_iter(0..12));
    let dynamic = json!({"rope_type": "dynamic", "factor": 4.0});
    for tiny in [
        Tiny::new(json!({"eos_token_id": ends})),
        Tiny::llama(json!({"model_type": "mistral", "sliding_window": 3, "eos_token_id": ends})),
        Tiny::llama(json!({"rope_scaling": dynamic, "max_position_embeddings": 32})),
    ] {
        let (mut settings, prompts) = (GenerateSettings::default(), prompts(7));
        (settings.max_tokens, settings.temperature, settings.batch) = (8, 0.0, 4);
        let model = tiny.load();
        let alone = prompts.iter().map(|prompt| model.generate(prompt, &settings).unwrap());
        let alone = Vec::from_iter(alone.map(|it| (it.tokens, it.stop)));
        for device in rushlight::testing::devices() {
            settings.dtype = Some(DType::F32);
            assert_eq!(
                generate_all(&tiny.load_on(&device).unwrap(), &prompts, &settings),
                alone,
                "{device}"
            );
        }
    }
}

#[test]
fn a_rows_draws_follow_from_its_number_and_not_from_its_neighbours() {
    let (model, mut prompts) = (Tiny::llama(json!({})).load(), prompts(20));
    let mut settings = GenerateSettings::default();
    (prompts[1], settings.max_tokens) = (prompts[0].clone(), 5);
    let together = generate_all(&model, &prompts, &settings);
    assert_ne!(together[0], together[1]);
    (prompts[0], settings.batch) = (vec![7; 40], 2);
    assert_eq!(generate_all(&model, &prompts, &settings)[1..], together[1..]);
}

/// Asserts that each of `tokens` is the likeliest in one pass over the whole text.
fn assert_greedy(model: &CausalLm, prompt: &[u32], tokens: &[u32]) {
    let ids = Vec::from_iter(prompt.iter().chain(tokens).map(|&id| i64::from(id)));
    let likeliest = model.forward(&row(&ids, model)).argmax(-1, false).to_vec::<i64>().unwrap();
    assert_eq!(likeliest[prompt.len() - 1..ids.len() - 1], ids[prompt.len()..]);
}

fn greedy(max_tokens: usize) -> GenerateSettings {
    let mut settings = GenerateSettings::default();
    (settings.max_tokens, settings.temperature, settings.dtype) =
        (max_tokens, 0.0, Some(DType::F32));
    settings
}

#[test]
fn a_cache_that_grows_keeps_what_it_holds() {
    let tiny = Tiny::llama(json!({"eos_token_id": null, "max_position_embeddings": 4096}));
    let model = tiny.load();
    let prompt = Vec::from_iter((0..1530).map(|at| random(3, at) as u32 % 200));
    let tokens = model.generate(&prompt, &greedy(560)).unwrap().tokens;
    assert_eq!(tokens.len(), 560);
    assert_greedy(&model, &prompt, &tokens);
}

#[test]
fn long_and_equal_prompts_get_their_own_answers_in_pieces_and_shared_pages() {
    let stretched = json!({"rope_type": "dynamic", "factor": 64.0});
    for changes in [
        json!({"model_type": "mistral", "sliding_window": 40, "max_position_embeddings": 4096}),
        json!({"rope_scaling": stretched, "max_position_embeddings": 64}),
    ] {
        let tiny = Tiny::llama(changes.clone());
        edit_json(&tiny.path("generation_config.json"), json!({"eos_token_id": []}));
        let text = |length| Vec::from_iter((0..length).map(|at| random(length, at) as u32 % 200));
        let (prompts, model) = ([33, 2100, 33, 16, 2100, 33].map(text), tiny.load());
        // Under dynamic scaling, only the first new token has the angles of a full pass.
        let count = if changes["rope_scaling"].is_null() { 3 } else { 1 };
        let expected = generate_all(&model, &prompts, &greedy(count));
        for (prompt, (tokens, _)) in prompts.iter().zip(&expected) {
            assert_eq!(tokens.len(), count);
            assert_greedy(&model, prompt, tokens);
        }
        for device in
            rushlight::testing::devices().iter().filter(|it| it.info().backend() == "cuda")
        {
            assert_eq!(
                generate_all(&tiny.load_on(device).unwrap(), &prompts, &greedy(count)),
                expected
            );
        }
    }
}

#[test]
fn the_penalty_counts_the_prompt_and_each_new_token() {
    let tiny = Tiny::llama(json!({"eos_token_id": null}));
    let (mut settings, prompts) = (greedy(20), prompts(3));
    settings.repetition_penalty = Some(1e6);
    for device in rushlight::testing::devices() {
        let answers = generate_all(&tiny.load_on(&device).unwrap(), &prompts, &settings);
        for (prompt, (tokens, _)) in prompts.iter().zip(answers) {
            let is_new =
                |at: usize| !prompt.contains(&tokens[at]) && !tokens[..at].contains(&tokens[at]);
            assert!((0..20).all(is_new), "{device}: {tokens:?} after {prompt:?}");
        }
    }
}

#[test]
fn little_memory_takes_fewer_rows_at_once_and_changes_no_token() {
    let tiny = Tiny::llama(json!({"eos_token_id": null}));
    let run = |room: Option<u64>| {
        let model = tiny.load();
        let (device, weights) = (model.device(), model.device().stats().live_bytes());
        if let Some(room) = room {
            device.limit_buffers(weights + room);
        }
        (generate_all(&model, &prompts(60), &greedy(40)), device.stats().peak_bytes() - weights)
    };
    let (expected, taken) = run(None);
    assert_eq!(run(Some(taken / 8)).0, expected);
}

#[test]
fn sequences_that_give_way_go_on_with_the_same_tokens() {
    let stretched = json!({"rope_type": "dynamic", "factor": 8.0});
    give_way(
        json!({"eos_token_id": null, "rope_scaling": stretched, "max_position_embeddings": 64}),
    );
}

#[test]
fn so_do_those_that_have_states() {
    let mut settings = rushlight_models::testing::tiny_families()[11].clone();
    (settings["eos_token_id"], settings["max_position_embeddings"]) = (json!(null), 512.into());
    settings["head_dim"] = 32.into();
    give_way(settings);
}

fn give_way(model: serde_json::Value) {
    let (tiny, mut settings, prompts) = (Tiny::llama(model), greedy(300), prompts(6));
    (settings.temperature, settings.repetition_penalty) = (0.3, Some(1.5));
    // wgpu runs a pass ahead as CUDA does, and has no libraries whose scratch would dwarf this cache.
    let suits = |it: &rushlight::Device| it.info().backend() == "wgpu" || it.info().id() == "cpu";
    for device in rushlight::testing::devices().into_iter().filter(suits) {
        let model = tiny.load_on(&device).unwrap();
        let (weights, plans) = (device.stats().live_bytes(), || device.stats().plan_hits());
        let (expected, passes) = (generate_all(&model, &prompts, &settings), plans());
        device.release_scratch();
        device.limit_buffers(weights + (device.stats().peak_bytes() - weights) * 2 / 3);
        assert_eq!(generate_all(&model, &prompts, &settings), expected, "{device}");
        assert!(plans() - passes > passes + 100, "{device}: all fitted at once");
    }
}

#[test]
fn a_prompt_that_cannot_fit_is_refused_before_any_answer() {
    let model = Tiny::llama(json!({"max_position_embeddings": 1 << 16})).load();
    model.device().limit_buffers(model.device().stats().live_bytes() + 1_000_000);
    let take = |_, _| panic!("there is an answer");
    let prompts = [vec![5], vec![6; 30_000]];
    let result = model.generate_all(&prompts, &greedy(2), |_, _| ControlFlow::Continue(()), take);
    assert_fails(result, "prompt 2 has 30000 tokens");
}

#[test]
fn unused_room_for_tokens_takes_no_memory() {
    let tiny = Tiny::llama(json!({"eos_token_id": null, "max_position_embeddings": 1 << 24}));
    let peak = |max_tokens| {
        let model = tiny.load();
        model.generate_streaming(&[5], &greedy(max_tokens), |_| ControlFlow::Break(())).unwrap();
        model.device().stats().peak_bytes()
    };
    assert_eq!(peak(usize::MAX), peak(600));
}

#[test]
fn output_that_is_not_finite_names_its_prompt_and_loses_no_earlier_answer() {
    let model = Tiny::llama(json!({"tie_word_embeddings": false, "eos_token_id": null})).load();
    let parameters = model.named_parameters().unwrap();
    let (_, table) = parameters.iter().find(|(name, _)| name.contains("embed_tokens")).unwrap();
    let is_damaged = Tensor::arange(table.shape()[0], model.device()).eq(9).unsqueeze(1);
    table.assign(&is_damaged.select(f32::NAN, table.tensor().detach()));
    let mut taken = Vec::new();
    let take = |number, _| {
        taken.push(number);
        Ok(())
    };
    let result = model.generate_all(
        &[[5], [6], [9], [7]],
        &greedy(1),
        |_, _| ControlFlow::Continue(()),
        take,
    );
    assert_fails(result, "prompt 3: the model's output is not finite");
    assert_eq!(taken, [0, 1]);
}

#[test]
fn suppressed_tokens_are_never_written() {
    let tiny = Tiny::llama(json!({"eos_token_id": null}));
    let suppressed = Vec::from_iter((0..262).filter(|id| ![7, 200].contains(id)));
    std::fs::write(
        tiny.path("generation_config.json"),
        json!({"suppress_tokens": suppressed}).to_string(),
    )
    .unwrap();
    for (device, temperature) in
        rushlight::testing::devices().iter().flat_map(|it| [(it, 0.0), (it, 5.0)])
    {
        let mut settings = greedy(20);
        (settings.temperature, settings.top_k, settings.top_p) =
            (temperature, Some(10), Some(0.99));
        let tokens = tiny.load_on(device).unwrap().generate(&[1, 2], &settings).unwrap().tokens;
        assert!(tokens.len() == 20 && tokens.iter().all(|id| [7, 200].contains(id)), "{tokens:?}");
    }
}

#[test]
fn suppressed_tokens_may_be_many_and_scattered() {
    let tiny = Tiny::llama(json!({"eos_token_id": null}));
    let even = json!({"suppress_tokens": Vec::from_iter((0..100_000).step_by(2))});
    std::fs::write(tiny.path("generation_config.json"), even.to_string()).unwrap();
    let mut settings = greedy(20);
    settings.temperature = 5.0;
    let tokens = tiny.load().generate(&[1, 2], &settings).unwrap().tokens;
    assert!(tokens.len() == 20 && tokens.iter().all(|id| id % 2 == 1), "{tokens:?}");
}
