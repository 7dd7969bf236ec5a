//! Comparisons with the values that `benchmarks/agreement/optimizer_reference.py` printed.

use rushlight::checkpoint::Value;
use rushlight::nn::Registry;
use rushlight::optim::{Optimizer, UpdateRule};

use super::*;

const SHAPES: [(&str, &[usize]); 4] =
    [("wide", &[4, 6]), ("tall", &[7, 3]), ("bias", &[3]), ("seldom", &[2])];

fn reference(case: &str) -> Value {
    let all: Value = include_str!("fixtures/optimizer_reference.json").parse().unwrap();
    all[case].clone()
}

fn numbers(list: &Value) -> impl Iterator<Item = f64> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap())
}

fn pattern(shape: &[usize], salt: usize, device: &Device) -> Tensor {
    let value = |i: usize| (((i * i * 7 + i * salt * 5 + salt * 13) % 29) as f32 - 14.0) / 8.0;
    Tensor::from_vec((0..shape.iter().product()).map(value).collect(), shape, device)
}

/// The parameters `in_bf16` are updated through matmuls in that type.
fn check<R: UpdateRule>(
    case: &str,
    in_bf16: &[&str],
    build: impl Fn(&Registry) -> Result<Optimizer<R>>,
) {
    let reference = reference(case);
    let expected = |name: &str| numbers(&reference[name]).map(|x| x as f32).collect::<Vec<_>>();
    on_every_device(|device| {
        let mut model = Registry::new();
        for (name, shape) in SHAPES {
            model.insert(name, Parameter::new(&pattern(shape, 0, device))?)?;
        }
        let (parameters, mut optimizer) = (model.named_parameters()?, build(&model)?);
        let mut norms = Vec::new();
        for step in 1..=20 {
            let norm = device.step(|| {
                let mut gradients = Gradients::new();
                for (_, p) in
                    parameters.iter().filter(|(name, _)| name != "seldom" || step % 3 == 0)
                {
                    gradients
                        .insert(p, p.tensor().detach() * 0.5 + pattern(&p.shape(), step, device));
                }
                optimizer.step(gradients).grad_norm().clone()
            })?;
            norms.push(norm.item()?);
        }
        // Half of bf16's spacing at 1, which is the size of the weights.
        let tolerance = |is_bf16| if is_bf16 { 1.0 / 256.0 } else { 1e-5 };
        assert_within(tolerance(!in_bf16.is_empty()), &norms, &expected("norms"));
        for (name, parameter) in &parameters {
            let tolerance = tolerance(in_bf16.contains(&&**name));
            assert_within(tolerance, &parameter.tensor().to_vec()?, &expected(name));
        }
        Ok(())
    });
}

#[test]
fn sgd_matches_pytorch() {
    let tuned = |optimizer: Sgd| optimizer.lr(0.05).weight_decay(0.1);
    check("sgd", &[], |model| Sgd::new(model).map(tuned));
    check("sgd_momentum", &[], |model| Sgd::with_momentum(model, 0.9).map(tuned));
    check("sgd_nesterov_clipped", &[], |model| {
        Sgd::with_nesterov(model, 0.9).map(|it| tuned(it).clip(8.0))
    });
}

#[test]
fn adam_matches_pytorch() {
    check("adam", &[], |model| Ok(Adam::new(model)?.lr(0.05).weight_decay(0.1)));
}

#[test]
fn adamw_matches_pytorch() {
    check("adamw", &[], |model| Ok(AdamW::new(model)?.lr(0.05).clip(0.0)));
    check("adamw_groups_clipped", &[], |model| {
        (AdamW::new(model)?.lr(0.05).weight_decay(0.1).betas(0.8, 0.95).eps(1e-3).clip(1.0))
            .group(Group::matching("wide").lr_scale(0.1))?
            .group(Group::matching("tall").lr_scale(0.1).weight_decay(0.9))?
            .group(Group::matching("t*").weight_decay(0.0))?
            .group(Group::matching("bias").weight_decay(0.3))
    });
}

#[test]
fn muon_matches_pytorch_within_bf16_rounding() {
    check("muon", &["wide", "tall"], |model| Ok(Muon::new(model)?.lr(0.02)));
    check("muon_options", &["tall"], |model| {
        Ok(Muon::excluding(model, &["wide"])?
            .lr(0.02)
            .momentum(0.8)
            .nesterov(false)
            .match_rms_adamw())
    });
}

#[test]
fn schedules_match_transformers() {
    let cases = [
        ("constant", Schedule::constant(0.5)),
        ("linear", Schedule::linear(0.5, 20)),
        ("cosine", Schedule::cosine(0.5, 20)),
    ];
    for (case, schedule) in cases {
        for (step, expected) in numbers(&reference(case)).enumerate() {
            assert!((schedule.warmup(3).lr(step) - expected).abs() < 1e-15, "{case} at {step}");
        }
        assert_eq!(schedule.lr(0), 0.5);
    }
}

#[test]
fn a_schedule_stays_at_zero_after_its_end() {
    assert_eq!(Schedule::cosine(0.5, 20).lr(40), 0.0);
    assert_eq!(Schedule::linear(0.5, 0).lr(0), 0.0);
    let all_warmup = Schedule::linear(0.5, 2).warmup(4);
    assert_eq!([all_warmup.lr(3), all_warmup.lr(4)], [0.375, 0.0]);
}
