use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::atomic::Ordering;

use rushlight::nn::{Lora, Module};
use rushlight::testing::{PlanReport, cramped, devices, dry_run, last_plan, unclaimed_plans};
use rushlight::{DType, ErrorKind};
use rushlight_models::random::random;
use rushlight_models::testing::{edit_json, save_tiny_llama};
use rushlight_models::{ModelFiles, Row, Tokens};
use serde_json::{Value, json};

use super::*;
use crate::step::{Outcome, Stepper};
use crate::task::{Batch, StepInput, for_training};
use crate::{
    BenchSettings, Ended, Event, GraderFunction, Task, TrainSettings, bench_train, preview_on,
    train,
};

fn config_of(settings: Value) -> ModelConfig {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), settings.to_string()).unwrap();
    ModelConfig::load(&ModelFiles::folder(folder.path()).unwrap()).unwrap()
}

/// What a refusal says would do.
fn least_in(message: &str) -> u64 {
    let rest = message.split_once("at least ").unwrap_or_else(|| panic!("{message}")).1;
    (rest.split_once(' ').unwrap().0.parse::<f64>().unwrap() * 1e9).round() as u64
}

#[test]
fn no_accepted_plan_exceeds_its_budget_and_a_refusal_names_one_that_does() {
    let (mut refused, mut choices) = (0, String::new());
    for seed in 0..24 {
        let pick =
            |key: u64, options: &[usize]| options[random(seed, key) as usize % options.len()];
        let (width, seq) = (pick(0, &[128, 256]), pick(1, &[64, 700, 2048, 6000]));
        let config = config_of(json!({
            "model_type": (["llama", "qwen3"][pick(2, &[0, 1])]), "hidden_size": width,
            "intermediate_size": width * pick(3, &[2, 8]), "num_hidden_layers": pick(4, &[2, 4]),
            "vocab_size": pick(5, &[512, 20_000]), "tie_word_embeddings": pick(6, &[0, 1]) == 1,
            "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
            "max_position_embeddings": 8192,
        }));
        let mut settings =
            BenchSettings { seq: Some(seq), warmup: 1, steps: 1, ..Default::default() };
        settings.batch = Some(pick(7, &[1, 3, 8]));
        settings.lora = (pick(8, &[0, 1, 1]) == 1).then(|| Lora::new(8));
        settings.four_bits = settings.lora.is_some() && pick(9, &[0, 0, 1]) == 1;
        let free = bench_train(&config, &settings, &dry_run()).unwrap().plan.device_bytes;
        let within = |budget: u64| {
            let device = dry_run();
            let report = bench_train(
                &config,
                &BenchSettings { memory: Some(budget), ..settings.clone() },
                &device,
            )?;
            let (peak, plan) = (device.stats().peak_bytes(), report.plan);
            assert!(
                peak <= plan.device_bytes && plan.device_bytes <= budget,
                "{seed}: {peak}, {plan}"
            );
            assert_eq!(unclaimed_plans(&device), 0, "{seed}: {plan}");
            Ok::<_, rushlight::Error>(plan)
        };
        let plan =
            within(free * pick(10, &[3, 10, 25, 50, 80]) as u64 / 100).unwrap_or_else(|error| {
                assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{seed}: {error}");
                refused += 1;
                within(least_in(&error.to_string()))
                    .unwrap_or_else(|error| panic!("{seed}: {error}"))
            });
        choices += &format!("{plan}\n");
    }
    assert!((3..20).contains(&refused), "{refused}");
    for choice in ["nothing recomputed", "blocks recomputed", "inputs", "the weights", "optimizer"]
    {
        assert!(choices.contains(choice), "{choice} in {choices}");
    }
}

const SMALL: &str = r#"{"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.05,
    "max_position_embeddings": 1024}"#;

fn small_llama(folder: &Path) -> ModelFiles {
    save_tiny_llama(&folder.join("model"), serde_json::from_str(SMALL).unwrap());
    ModelFiles::folder(folder.join("model")).unwrap()
}

/// The bits of three steps' losses and of the weights after them.
fn bits_after_steps(
    config: &ModelConfig,
    files: &ModelFiles,
    choice: Choice,
    dtype: DType,
    device: &Device,
) -> Vec<u32> {
    device.seed(0);
    let model = Model::of_language(&choice.apply(config, device), Some(files), device).unwrap();
    model.train();
    let stepping = Stepping { weight_decay: 0.1, clip: 1.0, dtype, is_fp8: false };
    let mut stepper =
        Stepper::alone(&model, stepping, choice.optimizer).unwrap().updates_apart(true);
    let row = |seed, length| {
        Row::next_tokens((0..length).map(|at| (random(seed, at) as u32 % 200, at > 9)))
    };
    let pass = |seed| {
        Batch::of(Tokens::pack(
            &[row(seed, 150), row(seed + 1, 90)],
            Room { tokens: 256, scored: 224 },
            device,
        ))
    };
    let mut values = Vec::new();
    for step in 0..3 {
        let input = StepInput {
            batches: vec![pass(4 * step), pass(4 * step + 2)],
            scored: 440,
            rows: Vec::new(),
        };
        values
            .push(Outcome::wait(stepper.step(input, 1e-2).unwrap().read().unwrap()).unwrap().loss);
    }
    if choice.offloads_activations && device.can_offload() {
        assert!(device.stats().host_bytes() > 0, "{choice:?}");
        stepper.rehearse(pass(0)).unwrap();
        assert!(last_plan(device).host_bytes > 0, "{choice:?}");
    }
    for (_, parameter) in model.named_parameters().unwrap().iter().filter(|it| it.1.is_trainable())
    {
        values.extend(parameter.tensor().to_vec::<f32>().unwrap());
    }
    assert!(values.iter().all(|value| value.is_finite()));
    values.into_iter().map(f32::to_bits).collect()
}

fn savings_change_no_bit(lora: Option<Lora>, four_bits: bool, sized_for: u64) {
    let folder = tempfile::tempdir().unwrap();
    let files = small_llama(folder.path());
    for device in devices().into_iter().filter(|it| it.info().id() != "nvrtc") {
        let dtype = if device.can_offload() { DType::BF16 } else { DType::F32 };
        let config = ModelConfig::load(&files).unwrap().four_bits(four_bits);
        let config = for_training(config, lora.as_ref(), dtype);
        let division = Division { sized_for: Some(sized_for), ..Division::default() };
        let plain = Choice { division, ..Choice::default() };
        let mut some = plain;
        (some.savings.recomputes, some.savings.keeps_attention) = (true, true);
        some.savings.spared_tokens = 256;
        let mut offloaded =
            Choice { offloads_activations: true, optimizer: OptimizerOnHost::Moments, ..some };
        (offloaded.savings.offloads_embedding, offloaded.savings.offloaded_share) = (true, 0.5);
        let mut all =
            Choice { offloads_activations: true, optimizer: OptimizerOnHost::All, ..plain };
        (all.savings.recomputes, all.savings.offloaded_share) = (true, 1.0);

        let expected = bits_after_steps(&config, &files, plain, dtype, &device);
        for choice in [some, all].into_iter().chain(device.can_offload().then_some(offloaded)) {
            let found = bits_after_steps(&config, &files, choice, dtype, &device);
            assert_eq!(found.len(), expected.len());
            let differing = found.iter().zip(&expected).filter(|(one, other)| one != other).count();
            assert_eq!(differing, 0, "of {} on {device} under {choice:?}", found.len());
        }
    }
}

#[test]
fn recomputing_and_offloading_change_no_bit_of_an_adapter() {
    let mut lora = Lora::new(8);
    lora.dropout = 0.1;
    savings_change_no_bit(Some(lora), false, 1 << 25);
}

#[test]
fn recomputing_and_offloading_change_no_bit_of_an_adapter_on_tiles_of_four_bits() {
    savings_change_no_bit(Some(Lora::new(8)), true, 1 << 21);
}

#[test]
fn recomputing_and_offloading_change_no_bit_of_all_weights() {
    savings_change_no_bit(None, false, 1 << 25);
}

#[test]
fn recomputing_and_offloading_change_no_bit_of_all_weights_in_tiles() {
    savings_change_no_bit(None, false, 1 << 21);
}

/// Four steps on uneven rows, with evaluation and saving.
fn chat_settings(folder: &Path, out: &str) -> TrainSettings {
    let row = |row: u64| {
        let text = |key| {
            String::from_iter(
                (0..20 + random(row, key) % 100)
                    .map(|at| char::from(b'a' + (random(row + key, at) % 26) as u8)),
            )
        };
        format!("{}\n", json!({"prompt": text(100), "completion": text(200)}))
    };
    fs::write(folder.join("data.jsonl"), String::from_iter((0..20).map(row))).unwrap();
    let mut settings = TrainSettings::new(folder.join("data.jsonl"), folder.join(out));
    (settings.fitting.lora, settings.conditions.batch, settings.computing.dtype) =
        (Some(4), Some(4), Some(DType::BF16.into()));
    (settings.conditions.steps, settings.val_fraction) = (Some(4), Some(0.2));
    settings
}

fn planned_run(
    files: &ModelFiles,
    settings: &TrainSettings,
    stops_after: usize,
) -> Result<(MemoryPlan, Ended)> {
    let (device, mut found) = (cramped(), None);
    let ended = train(files, settings, &device, |event| match event {
        Event::Planned { plan } => found = Some(plan.clone()),
        Event::Step { metrics, .. } => {
            settings.interrupt.store(metrics.step == stops_after, Ordering::Relaxed)
        }
        _ => {}
    })?;
    let (plan, peak) = (found.unwrap(), device.stats().peak_bytes());
    assert!(peak <= plan.device_bytes, "{peak} under {plan}");
    assert_eq!(unclaimed_plans(&device), 0, "{plan}");
    settings.interrupt.store(false, Ordering::Relaxed);
    Ok((plan, ended))
}

#[test]
fn a_run_resumes_exactly_in_less_memory_while_its_passes_fit() {
    let folder = tempfile::tempdir().unwrap();
    let files = small_llama(folder.path());
    let [whole, mut parted] = ["whole", "parted"].map(|out| chat_settings(folder.path(), out));
    let (ample, _) = planned_run(&files, &whole, 0).unwrap();
    assert!(matches!(planned_run(&files, &parted, 2).unwrap().1, Ended::Interrupted { step: 2 }));
    (parted.resume, parted.computing.memory) = (true, Some(ample.device_bytes as f64 * 0.7e-9));
    let (tight, _) = planned_run(&files, &parted, 0).unwrap();
    assert!(ample.recomputed_blocks == 0 && tight.recomputed_blocks > 0, "{ample} and {tight}");
    for file in ["metrics.jsonl", "model/model.safetensors"] {
        let [one, other] =
            [&whole, &parted].map(|it| fs::read(it.out().unwrap().join(file)).unwrap());
        assert!(one == other, "{file}");
    }
}

#[test]
fn answers_take_turns_with_the_steps_within_the_plan() {
    let folder = tempfile::tempdir().unwrap();
    let files = small_llama(folder.path());
    let rewarded = |out: &str, memory: Option<u64>| {
        let mut settings = chat_settings(folder.path(), out);
        let length = |asked: &Value| Ok(asked["completion"].as_str().unwrap().len() as f64);
        (settings.reading.task, settings.grading.grader_function) =
            (Some(Task::Grpo), Some(GraderFunction::new(length)));
        (settings.sampling.max_tokens, settings.conditions.steps) = (Some(24), Some(2));
        (settings.computing.memory, settings.val_fraction) =
            (memory.map(|it| it as f64 / 1e9), Some(0.1));
        settings.shaping.generations = Some(3);
        settings
    };
    let refusal = planned_run(&files, &rewarded("none", Some(1000)), 0).map(drop).unwrap_err();
    let least = Some(least_in(&refusal.to_string()));
    let (ample, _) = planned_run(&files, &rewarded("ample", None), 0).unwrap();
    let (tight, _) = planned_run(&files, &rewarded("whole", least), 0).unwrap();
    let is_limited = |plan: &MemoryPlan| plan.to_string().contains("answers written in");
    assert!(!is_limited(&ample) && is_limited(&tight), "{ample} and {tight}");

    let mut parted = rewarded("parted", least);
    assert!(matches!(planned_run(&files, &parted, 1).unwrap().1, Ended::Interrupted { step: 1 }));
    (parted.resume, parted.computing.memory) = (true, Some(1.0));
    assert!(is_limited(&planned_run(&files, &parted, 0).unwrap().0));
    let [one, other] = ["whole", "parted"]
        .map(|out| fs::read(folder.path().join(out).join("model/model.safetensors")).unwrap());
    assert!(one == other);
}

#[test]
fn preferences_and_a_teacher_hold_no_logits_whole_and_no_second_model_of_their_own() {
    let folder = tempfile::tempdir().unwrap();
    let files = small_llama(folder.path());
    edit_json(
        &folder.path().join("model/config.json"),
        json!({
            "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256, "num_hidden_layers": 2,
            "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64,
            "max_position_embeddings": 8192, "tie_word_embeddings": true,
        }),
    );
    let planned = |rows: &[Value], lora, teacher: Option<&Path>| {
        let mut settings = TrainSettings::new(folder.path().join("data.jsonl"), "unused");
        fs::write(&settings.data[0], String::from_iter(rows.iter().map(|row| format!("{row}\n"))))
            .unwrap();
        (settings.conditions.batch, settings.val_fraction) = (Some(rows.len()), Some(0.0));
        (settings.fitting.lora, settings.guidance.teacher) = (lora, teacher.map(Path::to_owned));
        let plan = preview_on(&dry_run(), &files, &settings, 0, |_| {}).unwrap().1.unwrap();
        assert!(plan.pass_tokens > 3900 && plan.recomputed_blocks == 0, "{plan}");
        plan.device_bytes
    };
    let answers = ["x", "y"].map(|letter| letter.repeat(1950));
    let chats = answers.each_ref().map(|it| json!({"prompt": "q", "completion": it}));
    let pairs = [json!({"prompt": "q", "chosen": answers[0], "rejected": answers[1]})];
    for lora in [Some(16), None] {
        let (supervised, preferring) = (planned(&chats, lora, None), planned(&pairs, lora, None));
        assert!(preferring < supervised + supervised / 4, "{preferring} beside {supervised}");
        // The teacher's weights take 0.77 GB, and one model's logits would take 1 GB.
        let taught = planned(&chats, lora, Some(files.name()));
        assert!(taught < supervised + 1_500_000_000, "{taught} beside {supervised}");
    }
}

#[test]
fn images_are_never_divided_and_a_refusal_names_a_batch_that_fits() {
    let config = ModelConfig::preset("resnet50").unwrap();
    let within = |batch| {
        let settings = BenchSettings {
            batch: Some(batch),
            memory: Some(1_500_000_000),
            warmup: 1,
            steps: 1,
            ..Default::default()
        };
        bench_train(&config, &settings, &dry_run())
    };
    let message = within(256).unwrap_err().to_string();
    let advice = message.split_once("--batch ").unwrap_or_else(|| panic!("{message}")).1;
    let batch: usize = advice.split(' ').next().unwrap().parse().unwrap();
    assert!(advice.contains(&format!("--accumulate {}", 256 / batch)), "{message}");
    assert_eq!(within(batch).unwrap().plan.pass_tokens, batch);
}

#[test]
fn a_run_that_cannot_fit_reads_no_weights_and_one_in_the_least_memory_ends() {
    let folder = tempfile::tempdir().unwrap();
    let (files, mut settings) = (small_llama(folder.path()), chat_settings(folder.path(), "run"));
    let [weights, aside] = ["model/model.safetensors", "aside"].map(|it| folder.path().join(it));
    fs::rename(&weights, &aside).unwrap();
    settings.computing.memory = Some(1e-4);
    let message = planned_run(&files, &settings, 0).map(drop).unwrap_err().to_string();
    assert!(
        message.contains("--memory allows 0.0001 GB") && message.contains("--bits 4"),
        "{message}"
    );
    fs::rename(aside, weights).unwrap();
    settings.computing.memory = Some(least_in(&message) as f64 / 1e9);
    assert!(matches!(planned_run(&files, &settings, 0).unwrap().1, Ended::Finished(_)));
}

fn planned_pass(config: &ModelConfig, choice: Choice) -> PlanReport {
    let (device, room) = (dry_run(), Room { tokens: 4096, scored: 2048 });
    let model = Model::of_language(&choice.apply(config, &device), None, &device).unwrap();
    let stepping = Stepping { weight_decay: 0.1, clip: 1.0, dtype: DType::BF16, is_fp8: false };
    let mut stepper =
        Stepper::alone(&model, stepping, choice.optimizer).unwrap().updates_apart(true);
    stepper.rehearse(Batch::of(Tokens::pack(&[], room, &device))).unwrap();
    last_plan(&device)
}

/// Each kind of product in a pass, as it would go to cuBLASLt.
fn products(config: &ModelConfig, choice: Choice) -> BTreeSet<String> {
    let text = planned_pass(config, choice).text;
    let products = text.lines().filter(|line| line.starts_with("matmul"));
    let kinds = BTreeSet::from_iter(
        products.map(|line| line.split(", pitches").next().unwrap().to_owned()),
    );
    assert!(!kinds.is_empty(), "{text}");
    kinds
}

#[test]
fn only_the_inputs_of_recomputed_blocks_and_the_results_of_attention_go_to_the_host() {
    let config = config_of(json!({
        "model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 1024,
        "num_hidden_layers": 6, "num_attention_heads": 32, "num_key_value_heads": 8,
    }));
    let config = for_training(config, Some(&Lora::new(16)), DType::BF16);
    let mut choice = Choice { offloads_activations: true, ..Choice::default() };
    (choice.savings.recomputes, choice.savings.keeps_attention) = (true, true);
    choice.savings.spared_tokens = 3 * 4096;
    // The first block's input is the embedding's own bf16, and the last attention is needed at once.
    let (inputs, attended) = (2 + 4 + 4, 5 * 2);
    let found = planned_pass(&config, choice).host_bytes / (4096 * 2048);
    assert!((inputs + attended..=inputs + attended + 2).contains(&found), "{found}");
}

#[test]
fn recomputing_runs_the_same_products_since_others_would_round_otherwise() {
    let config = config_of(json!({
        "model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256,
        "num_hidden_layers": 2, "num_attention_heads": 32, "num_key_value_heads": 8,
    }));
    for (lora, sized_for) in
        [(Some(16), None), (None, None), (Some(16), Some(1 << 30)), (None, Some(1 << 30))]
    {
        let config = for_training(config.clone(), lora.map(Lora::new).as_ref(), DType::BF16);
        let plain =
            Choice { division: Division { sized_for, ..Division::default() }, ..Choice::default() };
        let mut recomputing = plain;
        recomputing.savings.recomputes = true;
        assert_eq!(
            products(&config, plain),
            products(&config, recomputing),
            "{lora:?} {sized_for:?}"
        );
    }
}

#[test]
fn large_mixtures_in_four_bits_fit_common_cards() {
    let gpt_oss = json!({
        "model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"},
    });
    let qwen3 = json!({"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128});
    for (config, budget) in [(gpt_oss, 16_000_000_000), (qwen3, 24_000_000_000)] {
        let mut settings =
            BenchSettings { seq: Some(1024), warmup: 0, steps: 1, ..Default::default() };
        (settings.batch, settings.memory) = (Some(1), Some(budget));
        (settings.lora, settings.four_bits) = (Some(Lora::new(8)), true);
        let plan = bench_train(&config_of(config), &settings, &dry_run()).unwrap().plan;
        println!("{plan}");
        assert!(plan.device_bytes <= budget, "{plan}");
    }
}
