//! What full-size steps cost on an H100, so that a lost fusion shows without one.

use std::ops::ControlFlow;

use rushlight::autocast_fp8;
use rushlight::nn::Lora;
use rushlight::prelude::*;
use rushlight::testing::{PlanReport, dry_run, dry_run_with_nvrtc, last_plan};
use rushlight_models::{
    CausalLm, Fp8Layers, GenerateSettings, ModelConfig, ModelFiles, Room, Tokens,
};

/// The plan of a bf16 step, and the most bytes that the device held.
fn planned(config: &ModelConfig, shape: [usize; 2]) -> (PlanReport, u64) {
    planned_in(false, config, shape)
}

fn planned_in(fp8: bool, config: &ModelConfig, shape: [usize; 2]) -> (PlanReport, u64) {
    let device = dry_run();
    let model = CausalLm::new(config, &device).unwrap();
    let mut optimizer = AdamW::new(&model).unwrap().clip(1.0);
    let zeros = || Tensor::zeros(shape, DType::I64, &device);
    let (ids, labels) = device.step(|| (zeros(), zeros())).unwrap();
    let step = || {
        let forward = || model.forward(&ids).cross_entropy(&labels);
        let loss = if fp8 { autocast_fp8(forward) } else { autocast(DType::BF16, forward) };
        optimizer.step(loss.backward());
        loss
    };
    device.step(step).unwrap();
    let plan = last_plan(&device);
    assert_eq!((plan.state_copies, plan.fallbacks.len()), (0, 0));
    (plan, device.stats().peak_bytes())
}

#[test]
fn one_plan_draws_all_weights_in_place() {
    for dtype in [DType::F32, DType::BF16] {
        let device = dry_run();
        CausalLm::new(&ModelConfig::preset("gpt2").unwrap().weights_dtype(dtype), &device).unwrap();
        let plan = last_plan(&device);
        assert_eq!(device.stats().plan_misses(), 1);
        assert_eq!((plan.state_copies, plan.arena_bytes), (0, 0));
    }
}

#[test]
fn smollm2_merges_its_projections_and_keeps_little() {
    let (plan, peak) = planned(&ModelConfig::preset("smollm2-135m").unwrap(), [32, 1024]);
    // Four products a block, and the head in eight chunks, each once forward and twice backward. The
    // gate's activation runs inside the second half of its product, and its gradient inside another.
    // Rotary positions run inside the product of q, k and v.
    assert_eq!(plan.matmuls, 3 * (4 * 30 + 8) + 30);
    assert_eq!(plan.text.matches(", into kernel").count(), 3 * 30);
    assert_eq!(plan.text.matches(", into loss and gradient").count(), 8);
    assert!(plan.kernels <= 345, "{} kernels", plan.kernels);
    assert!(peak <= 16_500_000_000, "{peak} bytes");
}

#[test]
fn a_small_batch_of_gpt2_takes_few_launches() {
    let (plan, peak) = planned(&ModelConfig::preset("gpt2").unwrap().dropout(0.0), [4, 256]);
    assert_eq!(plan.matmuls, 3 * (4 * 12 + 1));
    assert!(plan.kernels <= 126, "{} kernels", plan.kernels);
    assert!(peak <= 2_400_000_000, "{peak} bytes");
}

fn config_of(json: &str) -> ModelConfig {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), json).unwrap();
    ModelConfig::load(&ModelFiles::folder(folder.path()).unwrap()).unwrap()
}

fn llama_1b() -> ModelConfig {
    config_of(
        r#"{"model_type": "llama", "vocab_size": 128256, "hidden_size": 2048,
        "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32,
        "num_key_value_heads": 8, "tie_word_embeddings": true}"#,
    )
}

#[test]
fn frozen_layers_in_fp8_are_read_as_they_lie_and_take_less_memory_than_bf16() {
    let config = llama_1b().weights_dtype(DType::BF16).lora(Lora::new(16));
    let (_, wide) = planned(&config, [2, 2048]);
    let (plan, peak) = planned_in(true, &config.fp8_layers(Fp8Layers::Large), [2, 2048]);
    // The keys and values are too small, and the first queries need no gradient of their input.
    assert_eq!(plan.text.matches("turn ").count(), 5 * 16 - 1);
    assert!(!plan.text.contains("narrow 8192x2048") && !plan.text.contains("kernel 1x16777216"));
    assert!(peak < wide, "{peak} bytes against {wide}");
}

#[test]
fn a_llama_of_a_billion_parameters_fuses_and_chunks_its_head() {
    let config = llama_1b();
    let (plan, peak) = planned(&config, [4, 2048]);
    // Gate and up are too large to gain from merging. The head takes two chunks.
    assert_eq!(plan.matmuls, 3 * (5 * 16 + 2));
    assert!(plan.kernels <= 251, "{} kernels", plan.kernels);
    assert!(peak <= 28_000_000_000, "{peak} bytes");

    let (narrow, peak) = planned_in(true, &config, [4, 2048]);
    // A block has four inputs, five weights and five gradients. Each chunk of the head has two.
    assert_eq!(narrow.narrowings, 14 * 16 + 1 + 2 * 2);
    let count = |formats| narrow.text.matches(formats).count();
    assert_eq!(count("E4M3/E4M3"), plan.matmuls / 3);
    assert_eq!(count("E5M2/E4M3") + count("E4M3/E5M2"), 2 * plan.matmuls / 3);
    assert!(narrow.kernels <= 251, "{} kernels", narrow.kernels);
    assert!(peak <= 31_600_000_000, "{peak} bytes");

    let adapted = config.lora(Lora::new(8)).weights_dtype(DType::BF16);
    let (narrow, _) = planned_in(true, &adapted, [4, 2048]);
    // An adapter's narrow product must not spoil the size of the one beside it.
    assert_eq!(narrow.text.matches("E4M3/E4M3").count(), 5 * 16 + 4);
}

/// The plan of a loss and its gradients over packed rows.
fn planned_packed(
    config: &ModelConfig,
    room: Room,
    loss: impl Fn(&CausalLm, &Tokens) -> Tensor,
) -> PlanReport {
    let device = dry_run();
    let model = CausalLm::new(config, &device).unwrap();
    let tokens = Tokens::pack(&[], room, &device);
    let mut sums = Accumulator::new(&model).unwrap();
    device.step(|| sums.add(autocast(DType::BF16, || loss(&model, &tokens)).backward())).unwrap();
    last_plan(&device)
}

#[test]
fn adapters_add_few_launches_and_no_pass_over_their_layers_results() {
    let adapted = llama_1b().lora(Lora::new(16)).weights_dtype(DType::BF16);
    let plan = planned_packed(&adapted, Room { tokens: 4096, scored: 2432 }, CausalLm::summed_loss);
    assert_eq!((plan.attentions, plan.attention_grads, plan.fallbacks.len()), (16, 16, 0));
    // Each layer's product takes its adapter's forward, and each input's gradient backward.
    assert_eq!(plan.text.matches("+ addend").count(), 16 * (7 + 4) - 1);
    assert!(plan.matmuls <= 16 * 47 + 2 && plan.kernels <= 200, "{}", plan.text);
    assert!(plan.text.contains("2432x2048 * 2048x128256"), "the head sees only scored tokens");
    assert!(plan.arena_bytes <= 6_200_000_000, "{} bytes", plan.arena_bytes);
}

#[test]
fn the_head_goes_by_chunks_under_any_loss_and_whole_logits_are_reported() {
    let config = ModelConfig::preset("gpt2").unwrap().dropout(0.0);
    let room = Room { tokens: 1 << 16, scored: 1 << 16 };
    let summed = planned_packed(&config, room, CausalLm::summed_loss);
    let contrasted = planned_packed(&config, room, |model, tokens| {
        let halves = model.token_log_probs(tokens).chunk(2, 0);
        (halves[0].sum() - halves[1].sum()).softplus()
    });
    assert!(summed.kept_whole.is_empty() && contrasted.kept_whole.is_empty());
    // All logits would take 6.6 GB.
    assert!(
        contrasted.arena_bytes < summed.arena_bytes + 500_000_000,
        "{}",
        contrasted.arena_bytes
    );

    let by_hand = planned_packed(&config, room, |model, tokens| {
        let all = model.logits(tokens).log_softmax(1);
        all.gather(1, &tokens.targets().unsqueeze(1)).sum().softplus()
    });
    let [warning] = &by_hand.kept_whole[..] else { panic!("{:?}", by_hand.kept_whole) };
    assert!(warning.contains("65536x50257") && warning.contains(" GB"), "{warning}");
}

#[test]
fn a_frozen_head_computes_each_chunk_of_logits_once_under_any_loss() {
    let frozen = llama_1b().weights_dtype(DType::BF16);
    let (adapted, room) = (frozen.clone().lora(Lora::new(16)), Room { tokens: 4096, scored: 4096 });
    let summed = planned_packed(&adapted, room, CausalLm::summed_loss);
    let contrasted = planned_packed(&adapted, room, |model, tokens| {
        model.token_log_probs(tokens).sum().softplus()
    });
    let taught = planned_packed(&adapted, room, |model, tokens| {
        model.token_divergences(&CausalLm::new(&frozen, model.device()).unwrap(), tokens).sum()
    });
    for (plan, products) in [(contrasted, 4), (taught, 2 * 8)] {
        assert_eq!(plan.text.matches("* 2048x128256").count(), products);
        assert!(plan.arena_bytes <= summed.arena_bytes, "{} bytes", plan.arena_bytes);
    }
}

#[test]
fn a_decoding_step_copies_nothing_and_multiplies_siblings_abreast() {
    let mut settings = GenerateSettings::default();
    (settings.max_tokens, settings.top_p, settings.repetition_penalty) = (3, Some(0.9), Some(1.1));
    let dense = ModelConfig::preset("smollm2-135m").unwrap().weights_dtype(DType::BF16);
    let adapted = dense.clone().lora(Lora::new(16));
    // The launches of products in each of the 30 layers.
    for (config, rows, launches) in
        [(&dense, 1, 4), (&dense, 9, 4), (&adapted, 1, 12), (&dense, 200, 7)]
    {
        let device = dry_run_with_nvrtc().unwrap_or_else(dry_run);
        let (model, prompts) = (CausalLm::new(config, &device).unwrap(), vec![[5, 6]; rows]);
        model
            .generate_all(&prompts, &settings, |_, _| ControlFlow::Continue(()), |_, _| Ok(()))
            .unwrap();
        let plan = last_plan(&device);
        assert_eq!(
            (plan.copies, plan.state_copies, plan.fallbacks.len(), plan.sorts),
            (0, 0, 0, 0)
        );
        assert_eq!((plan.attentions, plan.matmuls), (30, 30 * launches + 1), "{rows} rows");
        // The logits in a few forms, and nothing of the size of a layer's cache.
        assert!(plan.arena_bytes < (12 << 20) + rows * 49152 * 16, "{}", plan.arena_bytes);
    }
}

#[test]
fn the_later_families_fuse_at_their_real_widths() {
    let gemma4 = r#""model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144,
        "num_key_value_heads": 1, "num_kv_shared_layers": 2, "final_logit_softcapping": 30,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"]"#;
    // The cap on Gemma 4's logits keeps its loss apart from their product.
    for (settings, attentions, fused_losses, kernels) in [
        (r#""model_type": "gemma3_text", "sliding_window_pattern": 2"#, 4, 8, 125),
        (gemma4, 4, 0, 123),
        (
            r#""model_type": "phi3", "num_attention_heads": 24, "partial_rotary_factor": 0.75"#,
            4,
            1,
            81,
        ),
        (r#""model_type": "ministral3""#, 4, 4, 82),
        (r#""model_type": "lfm2", "full_attn_idxs": [2]"#, 1, 2, 89),
    ] {
        let config = config_of(&format!(r#"{{{settings}, "num_hidden_layers": 4}}"#));
        let adapted = config.lora(Lora::new(16)).weights_dtype(DType::BF16);
        let room = Room { tokens: 8192, scored: 5120 };
        let plan = planned_packed(&adapted, room, CausalLm::summed_loss);
        assert!(plan.fallbacks.is_empty() && plan.kept_whole.is_empty(), "{settings}");
        assert_eq!((plan.attentions, plan.attention_grads), (attentions, attentions), "{settings}");
        assert_eq!(plan.text.matches(", into loss").count(), fused_losses, "{settings}");
        assert!(plan.kernels <= kernels, "{} kernels for {settings}", plan.kernels);
    }
}
