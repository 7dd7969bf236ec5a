//! The forms that files have experts in, the balancing loss, and what full-size models with them need.

use std::fs;

use rushlight::FourBit;
use rushlight::nn::{Lora, StateDict};
use rushlight::prelude::*;
use rushlight::testing::{dry_run, last_plan};
use rushlight_models::testing::{edit_json, tiny_families};
use rushlight_models::{CausalLm, ModelConfig, ModelFiles, Room, Row, Tokens};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::families::{family, packed};
use crate::{Tiny, cpu, folders, largest_difference, logits};

const EXPERTS: &str = "model.layers.1.mlp.experts";

fn qwen3_moe() -> Tiny {
    family(tiny_families()[8].clone())
}

/// Gives the weights the entries of `added`, in the place of those whose names start with `removed`.
fn replace(tiny: &Tiny, removed: &str, added: impl IntoIterator<Item = (String, Tensor)>) {
    let (path, mut new) = (tiny.path("model.safetensors"), StateDict::new());
    let old = StateDict::read(&path).unwrap();
    let kept = old.names().filter(|name| !name.starts_with(removed));
    for (name, value) in
        kept.map(|name| (name.to_owned(), old.get(name, &cpu()).unwrap())).chain(added)
    {
        new.insert(&name, &value).unwrap();
    }
    new.save(path).unwrap();
}

fn value_of(model: &CausalLm, name: &str) -> Tensor {
    model.named_parameters().unwrap().into_iter().find(|it| it.0 == name).expect(name).1.tensor()
}

#[test]
fn experts_are_saved_apart_and_read_stacked_too() {
    let tiny = qwen3_moe();
    let (model, saved) = (tiny.load(), StateDict::read(tiny.path("model.safetensors")).unwrap());
    let stacks = ["gate_up_proj", "down_proj"].map(|stack| {
        (format!("{EXPERTS}.{stack}"), value_of(&model, &format!("{EXPERTS}.{stack}.weight")))
    });
    let up =
        saved.get(&format!("{EXPERTS}.3.up_proj.weight"), &cpu()).unwrap().to_vec::<f32>().unwrap();
    assert_eq!(up, stacks[0].1.narrow(0, 3, 1).narrow(1, 6, 6).to_vec::<f32>().unwrap());

    replace(&tiny, "nothing", stacks[1..].to_vec());
    tiny.assert_refused("is stored in two forms");
    replace(&tiny, EXPERTS, stacks);
    assert_eq!(logits(&tiny.load()), logits(&model));
}

#[test]
fn experts_that_are_missing_or_too_many_are_named() {
    let tiny = qwen3_moe();
    for (setting, count, cause) in [
        ("num_experts", 4, "instead of [4, 8, 6]"),
        ("num_experts_per_tok", 6, "experts for each token"),
    ] {
        let config = fs::read(tiny.path("config.json")).unwrap();
        edit_json(&tiny.path("config.json"), json!({setting: count}));
        tiny.assert_refused(cause);
        fs::write(tiny.path("config.json"), config).unwrap();
    }
    replace(&tiny, &format!("{EXPERTS}.2.up_proj"), []);
    tiny.assert_refused("experts.2.up_proj.weight is missing");
    replace(&tiny, &format!("{EXPERTS}.2."), []);
    tiny.assert_refused("experts.2.down_proj.weight is missing");
}

#[test]
fn the_targets_of_a_dense_model_reach_both_stacks_and_a_router_is_saved_as_a_parameter() {
    for family in [8, 11] {
        let tiny = Tiny::llama(tiny_families()[family].clone());
        let lora = Lora::new(2).targets(["gate_proj", "up_proj", "down_proj", "gate"]);
        let model = CausalLm::load(&tiny.config().lora(lora), &tiny.files(), &cpu()).unwrap();
        model.save_adapter(&tiny.tokenizer(), tiny.beside("adapter")).unwrap();
        let written: Value =
            serde_json::from_slice(&fs::read(tiny.beside("adapter/adapter_config.json")).unwrap())
                .unwrap();
        let of_layer = ["gate.weight", "experts.gate_up_proj", "experts.down_proj"]
            .map(|it| json!(format!("model.layers.0.mlp.{it}")));
        assert_eq!(written["target_parameters"].as_array().unwrap()[..3], of_layer);

        let (mut old, factor) = (StateDict::new(), Tensor::zeros([2, 6], DType::F32, &cpu()));
        old.insert(&format!("base_model.model.{EXPERTS}.0.down_proj.lora_A.weight"), &factor)
            .unwrap();
        old.save(tiny.beside("adapter/adapter_model.safetensors")).unwrap();
        crate::assert_fails(crate::open(tiny.beside("adapter")), "merge the adapter with peft");
    }
}

#[test]
fn mxfp4_stays_in_four_bits_and_is_saved_dense() {
    let mut settings = tiny_families()[10].clone();
    (settings["hidden_size"], settings["intermediate_size"]) = (32.into(), 64.into());
    let (tiny, device) = (Tiny::llama(settings), cpu());
    let codes = Vec::from_iter((0..6 * 32 * 32).map(|at| (at * 37 % 251) as u8));
    let exponents = [121, 122, 123].repeat(128);
    let values = FourBit::from_mxfp4(&[6, 32, 64], codes.clone(), exponents.clone()).unwrap();
    let name = format!("{EXPERTS}.down_proj");
    let bias = (format!("{name}_bias"), Tensor::zeros([6, 32], DType::F32, &device));
    replace(&tiny, &name, [(name.clone(), values.tensor(&device).unwrap().t()), bias.clone()]);
    let expected = logits(&tiny.load());

    let blocks =
        (format!("{name}_blocks"), Tensor::from_bytes(codes, [6, 32, 2, 16], DType::U8, &device));
    let scales =
        (format!("{name}_scales"), Tensor::from_bytes(exponents, [6, 32, 2], DType::U8, &device));
    edit_json(&tiny.path("config.json"), json!({"quantization_config": {"quant_method": "mxfp4"}}));
    replace(&tiny, &name, [blocks.clone(), bias.clone()]);
    tiny.assert_refused("its scales are not in MXFP4");
    replace(&tiny, &name, [blocks, scales, bias]);
    let model = tiny.load();
    let packed = model.named_parameters().unwrap().into_iter().filter(|it| it.1.is_packed());
    assert!(packed.map(|it| it.0).eq([format!("{name}.weight")]));
    assert!(largest_difference(&logits(&model), &expected) < 1e-4);
    model.save(&tiny.tokenizer(), tiny.beside("saved")).unwrap();
    assert_eq!(logits(&crate::open(tiny.beside("saved")).unwrap()), expected);
}

#[test]
fn an_empty_stack_in_mxfp4_may_claim_any_width_and_is_refused() {
    let tiny = Tiny::llama(tiny_families()[10].clone());
    let (mut stored, name) = (folders::read(&tiny), format!("{EXPERTS}.down_proj"));
    stored.remove(&name);
    let shape = [0, 0, usize::MAX / 2];
    stored.insert(format!("{name}_blocks"), (Dtype::U8, [&shape[..], &[16]].concat(), Vec::new()));
    stored.insert(format!("{name}_scales"), (Dtype::U8, shape.into(), Vec::new()));
    folders::write(&tiny, folders::WEIGHTS, &stored);
    tiny.assert_refused("down_proj.weight has the shape [0, ");
}

#[test]
fn an_adapter_on_either_stack_or_both_has_the_form_of_peft_and_trains_on() {
    let tiny = qwen3_moe();
    for (targets, factor, shape) in [
        (&["gate_up_proj", "down_proj"][..], "base_layer.lora_B", [12, 15]),
        (&["gate_up_proj"], "lora_B", [12, 15]),
        (&["down_proj", "q_proj"], "lora_A", [15, 6]),
    ] {
        let config = tiny.config().lora(Lora::new(3).dropout(0.1).targets(targets.iter().copied()));
        let model = CausalLm::load(&config, &tiny.files(), &cpu()).unwrap();
        let folder = tiny.beside(&targets.concat());
        model
            .trainable()
            .unwrap()
            .named_parameters()
            .unwrap()
            .iter()
            .for_each(|(_, it)| it.draw(0.2));
        model.save_adapter(&tiny.tokenizer(), &folder).unwrap();
        let saved = StateDict::read(folder.join("adapter_model.safetensors")).unwrap();
        assert_eq!(
            saved
                .get(&format!("base_model.model.{EXPERTS}.{factor}.weight"), &cpu())
                .unwrap()
                .shape(),
            shape
        );
        let written: Value =
            serde_json::from_slice(&fs::read(folder.join("adapter_config.json")).unwrap()).unwrap();
        assert!(
            written["target_parameters"].to_string().contains(&format!("{EXPERTS}.{}", targets[0]))
        );
        assert_eq!(written["lora_dropout"], 0.0);

        let files = ModelFiles::folder(&folder).unwrap();
        let merged = ModelConfig::load(&files).unwrap();
        for config in [merged.clone().lora(Lora::new(3)), merged] {
            let again = CausalLm::load(&config, &files, &cpu()).unwrap();
            assert!(largest_difference(&logits(&again), &logits(&model)) < 1e-4, "{targets:?}");
        }
    }
}

#[test]
fn an_adapter_whose_first_stack_has_a_rank_of_its_own_is_only_merged() {
    let (tiny, lora) = (qwen3_moe(), Lora::new(4).alpha(6.0).targets(["gate_up_proj"]));
    let model = CausalLm::load(&tiny.config().lora(lora), &tiny.files(), &cpu()).unwrap();
    let folder = tiny.beside("adapter");
    model.trainable().unwrap().named_parameters().unwrap().iter().for_each(|(_, it)| it.draw(0.2));
    model.save_adapter(&tiny.tokenizer(), &folder).unwrap();
    let [ranks, alphas] = [4, 6].map(|own| json!({r".*\.gate_up_proj": own}));
    let changes = json!({"r": 2, "lora_alpha": 1, "rank_pattern": ranks, "alpha_pattern": alphas});
    edit_json(&folder.join("adapter_config.json"), changes);
    assert!(largest_difference(&logits(&crate::open(&folder).unwrap()), &logits(&model)) < 1e-4);
    let files = ModelFiles::folder(&folder).unwrap();
    let continued =
        CausalLm::load(&ModelConfig::load(&files).unwrap().lora(Lora::new(2)), &files, &cpu());
    crate::assert_fails(continued, "can only be merged");
}

#[test]
fn the_balancing_loss_follows_the_config_and_leaves_the_filler_out() {
    let tiny = qwen3_moe();
    let loss = |tokens: usize| {
        let model = tiny.load();
        let tokens =
            Tokens::pack(&packed(model.device()).0, Room { tokens, scored: 16 }, model.device());
        [model.summed_loss(&tokens), no_grad(|| model.summed_loss(&tokens))]
            .map(|it| it.item::<f32>().unwrap() / 14.0)
    };
    let [plain, _] = loss(26);
    edit_json(&tiny.path("config.json"), json!({"router_aux_loss_coef": 0.5}));
    assert_eq!(loss(26), [plain; 2]);
    edit_json(&tiny.path("config.json"), json!({"output_router_logits": true}));
    let [balanced, evaluated] = loss(26);
    assert!(
        balanced - plain > 0.9 && (evaluated - plain).abs() < 1e-5,
        "{balanced} and {evaluated} from {plain}"
    );
    assert!((loss(64)[0] - balanced).abs() < 1e-5);
    // With even chances it is the number of experts that a token takes, whichever those are.
    let routers = [0, 1].map(|layer| {
        (format!("model.layers.{layer}.mlp.gate.weight"), Tensor::zeros([5, 8], DType::F32, &cpu()))
    });
    routers.into_iter().for_each(|router| replace(&tiny, &router.0.clone(), [router]));
    let [balanced, evaluated] = loss(32);
    assert!((balanced - evaluated - 0.5 * 2.0).abs() < 1e-5);
}

#[test]
fn one_plan_serves_every_routing_and_keeps_no_decoded_expert() {
    let folder = tempfile::tempdir().unwrap();
    let json = r#"{"model_type": "qwen3_5_moe_text", "num_hidden_layers": 4, "vocab_size": 1024}"#;
    fs::write(folder.path().join("config.json"), json).unwrap();
    let config = ModelConfig::load(&ModelFiles::folder(folder.path()).unwrap()).unwrap();
    let config = config.lora(Lora::new(8)).four_bits(true).weights_dtype(DType::BF16);
    let device = dry_run();
    let model = CausalLm::new(&config.recompute(true), &device).unwrap();
    let mut optimizer = AdamW::new(&model).unwrap();
    let mut step = |lengths: [u32; 2]| {
        let rows = lengths.map(|length| Row::next_tokens((0..length).map(|id| (id, true))));
        let tokens = Tokens::pack(&rows, Room { tokens: 1024, scored: 1024 }, &device);
        device.step(|| optimizer.step(model.summed_loss(&tokens).backward())).unwrap();
        device.stats().plan_misses()
    };
    step([500, 500]);
    assert_eq!(step([300, 700]), step([1000, 9]));
    let plan = last_plan(&device);
    assert_eq!((plan.attention_grads, plan.fallbacks.len()), (4, 0));
    // One layer's decoded experts would take 1.6 GB.
    assert!(plan.arena_bytes < 800_000_000, "{} bytes", plan.arena_bytes);
}
