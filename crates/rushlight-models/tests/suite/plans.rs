//! What full-size training steps cost on an H100, so that a lost fusion shows without one.

use rushlight::autocast_fp8;
use rushlight::nn::Lora;
use rushlight::prelude::*;
use rushlight::testing::{PlanReport, dry_run, last_plan};
use rushlight_models::{CausalLm, ModelConfig, ModelFiles};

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
    // Four products a block, and the head in eight chunks, each once forward and twice backward.
    assert_eq!(plan.matmuls, 3 * (4 * 30 + 8));
    assert!(plan.kernels <= 471, "{} kernels", plan.kernels);
    assert!(peak <= 16_500_000_000, "{peak} bytes");
}

#[test]
fn a_small_batch_of_gpt2_takes_few_launches() {
    let (plan, peak) = planned(&ModelConfig::preset("gpt2").unwrap().dropout(0.0), [4, 256]);
    assert_eq!(plan.matmuls, 3 * (4 * 12 + 1));
    assert!(plan.kernels <= 123, "{} kernels", plan.kernels);
    assert!(peak <= 2_400_000_000, "{peak} bytes");
}

#[test]
fn a_llama_of_a_billion_parameters_fuses_and_chunks_its_head() {
    let folder = tempfile::tempdir().unwrap();
    let config = r#"{"model_type": "llama", "vocab_size": 128256, "hidden_size": 2048,
        "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32,
        "num_key_value_heads": 8, "tie_word_embeddings": true}"#;
    std::fs::write(folder.path().join("config.json"), config).unwrap();
    let config = ModelConfig::load(&ModelFiles::folder(folder.path()).unwrap()).unwrap();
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
