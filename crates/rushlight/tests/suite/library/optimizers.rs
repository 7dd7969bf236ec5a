use rushlight::nn::Registry;
use rushlight::optim::{Optimizer, StepSettings, UpdateRule, WeightAverage};

use super::*;

#[test]
fn adamw_updates_a_parameter_made_from_a_transposed_view() {
    on_every_device(|device| {
        let model = [Parameter::new(&floats(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3], device).t())?];
        let mut gradients = Gradients::new();
        gradients.insert(&model[0], floats(&[1.0, -1.0, 1.0, 1.0, -1.0, -1.0], [3, 2], device));
        AdamW::new(&model)?.lr(0.1).weight_decay(0.0).step(gradients);
        assert_values(&model[0].tensor(), &[0.9, 4.1, 1.9, 4.9, 3.1, 6.1]);
        Ok(())
    });
}

#[test]
fn a_new_learning_rate_takes_effect_in_the_same_plan() {
    on_every_device(|device| {
        let model = [parameter(&[1.0], [1], device)];
        let mut optimizer = AdamW::new(&model)?;
        // Reading the state computes its first values, which has plans of its own.
        optimizer.state_dict()?;
        let misses = device.stats().plan_misses();
        for (lr, expected) in
            [(0.1, 0.9), (0.05, 0.85), (0.025, 0.825), (0.0, 0.825), (1.0, -0.175)]
        {
            optimizer.set_lr(lr);
            device.step(|| drop(optimizer.step(model[0].tensor().sum().backward())))?;
            assert_values(&model[0].tensor(), &[expected]);
        }
        assert_eq!(device.stats().plan_misses() - misses, 1);
        Ok(())
    });
}

#[test]
fn bias_correction_stays_accurate_for_betas_near_one_and_at_zero() {
    on_every_device(|device| {
        for (first, second) in [(0.99999, 0.9999999), (0.0, 0.0), (0.91, 0.97)] {
            let model = [parameter(&[0.0], [1], device)];
            let mut optimizer = Adam::new(&model)?.lr(1.0).betas(first, second);
            for _ in 0..5 {
                model[0].load(&floats(&[0.0], [1], device))?;
                optimizer.step(uniform_gradients(&model, 1.0));
                assert_within(3e-6, &model[0].tensor().to_vec()?, &[-1.0]);
            }
        }
        Ok(())
    });
}

#[test]
fn decay_spares_norms_and_biases_whatever_their_names() {
    on_every_device(|device| {
        let mut model = Registry::new();
        for name in ["ln_1", "ln_f", "q_norm", "input_layernorm", "norm", "dense"] {
            model.insert(name, LayerNorm::new(2, device)?)?;
        }
        model.insert("norm_projection", Linear::new(2, 2, device)?)?;
        for (_, parameter) in model.named_parameters()? {
            parameter.assign(&Tensor::ones(parameter.shape(), DType::F32, device));
        }
        AdamW::new(&model)?.lr(0.1).weight_decay(0.5).step(uniform_gradients(&model, 0.0));
        for (path, parameter) in model.named_parameters()? {
            let expected =
                if path == "norm_projection.weight" { &[0.95; 4][..] } else { &[1.0; 2] };
            assert_values(&parameter.tensor(), expected);
        }
        Ok(())
    });
}

/// An optimizer as a user would write it.
struct SignOfSum;

impl UpdateRule for SignOfSum {
    type Coefficients = f64;

    fn state_names(&self, _: &Parameter) -> &[&str] {
        &["sum"]
    }

    fn coefficients(&self, settings: &StepSettings) -> f64 {
        settings.lr()
    }

    fn update(&self, &lr: &f64, value: &Tensor, grad: &Tensor, state: &mut [Tensor]) -> Tensor {
        state[0] = &state[0] + grad;
        value - state[0].gt(0.0).select(lr, -lr)
    }
}

fn check_bad_steps<R: UpdateRule>(
    device: &Device,
    build: impl Fn(&[Linear]) -> Result<Optimizer<R>>,
) -> Result<()> {
    let model = [Linear::new(2, 2, device)?, Linear::new(2, 2, device)?];
    let mut optimizer = build(&model)?;
    let mut step = |gradient: f32, loss: f32| -> Result<_> {
        let mut gradients = uniform_gradients(&model[0], 1.0);
        gradients.insert(model[0].bias().unwrap(), floats(&[1.0, gradient], [2], device));
        gradients.set_loss(floats(&[loss], [], device));
        let applied = device.step(|| optimizer.step(gradients).applied().clone())?;
        Ok((applied.item::<bool>()?, model.state_dict()?, optimizer.state_dict()?))
    };
    let (applied, weights, state) = step(1.0, 1.0)?;
    assert!(applied);
    for (gradient, loss) in
        [(f32::NAN, 1.0), (f32::INFINITY, 1.0), (1.0, f32::NAN), (1.0, f32::INFINITY)]
    {
        assert_eq!(step(gradient, loss)?, (false, weights.clone(), state.clone()));
    }
    assert_ne!(step(1.0, 1.0)?.1, weights);
    Ok(())
}

#[test]
fn a_loss_or_gradient_that_is_not_finite_changes_nothing() {
    on_every_device(|device| {
        check_bad_steps(device, AdamW::new)?;
        check_bad_steps(device, |model| Ok(Sgd::with_momentum(model, 0.9)?.clip(1.0)))?;
        check_bad_steps(device, Muon::new)?;
        check_bad_steps(device, |model| Optimizer::with_rule(model, SignOfSum))
    });
}

#[test]
fn a_users_rule_gets_clipped_gradients_and_named_state() {
    on_every_device(|device| {
        let model = [parameter(&[1.0; 4], [4], device)];
        let mut optimizer = Optimizer::with_rule(&model, SignOfSum)?.lr(0.25).clip(1.0);
        assert_values(optimizer.step(uniform_gradients(&model, 3.0)).grad_norm(), &[6.0]);
        assert_values(&model[0].tensor(), &[0.75; 4]);
        assert_values(&optimizer.state_dict()?.get("0.sum", device).unwrap(), &[0.5; 4]);
        Ok(())
    });
}

/// The launches of a step in which `build`'s optimizer updates `count` matrices that autocast reads.
fn launches_to_update<R: UpdateRule>(
    count: usize,
    build: impl Fn(&[Linear]) -> Result<Optimizer<R>>,
) -> Result<usize> {
    let device = testing::dry_run();
    let model = (0..count).map(|_| Linear::without_bias(32, 32, &device));
    let model = model.collect::<Result<Vec<_>>>()?;
    let mut gradients = Gradients::new();
    for layer in &model {
        let input = floats(&[1.0; 1024], [32, 32], &device);
        device.step(|| autocast(DType::BF16, || layer.forward(&input)))?;
        gradients.insert(layer.weight(), input);
    }
    let mut optimizer = build(&model)?.clip(1.0);
    device.step(|| optimizer.step(gradients))?;
    Ok(testing::last_plan(&device).steps)
}

#[test]
fn a_parameter_costs_one_kernel_for_its_norm_and_one_for_its_state_and_bf16_copy() -> Result<()> {
    fn check<R: UpdateRule>(build: impl Fn(&[Linear]) -> Result<Optimizer<R>>) -> Result<()> {
        let added = launches_to_update(5, &build)? - launches_to_update(4, &build)?;
        assert!(added <= 2, "{} takes {added} launches", std::any::type_name::<R>());
        Ok(())
    }
    check(AdamW::new)?;
    check(Adam::new)?;
    check(|model| Sgd::with_nesterov(model, 0.9))?;
    check(|model| Optimizer::with_rule(model, SignOfSum))
}

#[test]
fn an_update_reaches_the_copy_that_autocast_reads() {
    on_every_device(|device| {
        let layer = Linear::from_parameters(parameter(&[1.0], [1, 1], device), None)?;
        let mut optimizer = AdamW::new(&layer)?.lr(0.25).weight_decay(0.0);
        for (scale, expected) in [(1.0, 1.0), (f32::NAN, 0.75), (1.0, 0.75), (1.0, 0.5)] {
            let output = device.step(|| {
                let input = floats(&[1.0], [1, 1], device);
                let output = autocast(DType::BF16, || layer.forward(&input)).sum();
                optimizer.step((&output * scale).backward());
                output
            })?;
            assert_values(&output, &[expected]);
        }
        Ok(())
    });
}

#[test]
fn a_step_that_fails_before_its_launch_can_be_taken_again() -> Result<()> {
    let (device, failure) = testing::unreliable();
    let model = [parameter(&[1.0], [1], &device)];
    let mut optimizer = AdamW::new(&model)?.lr(0.1);
    for (gradient, expected) in [(1.0, 0.9), (2.0, 0.803482), (-1.0, 0.761473)] {
        let mut step = || device.step(|| optimizer.step(uniform_gradients(&model, gradient)));
        failure.at(testing::Stage::Prepare);
        assert_error(step(), &["out of memory"]);
        step()?;
        assert_values(&model[0].tensor(), &[expected]);
    }
    Ok(())
}

#[test]
fn a_reloaded_optimizer_continues_where_it_stopped() {
    on_every_device(|device| {
        let model = [parameter(&[1.0], [1], device)];
        let mut optimizer = AdamW::new(&model)?.lr(0.1);
        for (gradient, expected) in [(1.0, 0.9), (2.0, 0.803482)] {
            optimizer.step(uniform_gradients(&model, gradient));
            assert_values(&model[0].tensor(), &[expected]);
        }
        let mut reloaded = AdamW::new(&model)?;
        reloaded.load_state_dict(&optimizer.state_dict()?)?;
        reloaded.step(uniform_gradients(&model, -1.0));
        assert_values(&model[0].tensor(), &[0.761473]);
        assert_error(Sgd::new(&model)?.load_state_dict(&optimizer.state_dict()?), &["`0.exp_avg`"]);
        Ok(())
    });
}

#[test]
fn a_bf16_parameter_has_f32_state() {
    on_every_device(|device| {
        let model = [Parameter::new(&Tensor::ones([2], DType::BF16, device))?];
        let mut optimizer = AdamW::new(&model)?.lr(0.25);
        optimizer.step(uniform_gradients(&model, 1.0));
        assert_values(&model[0].tensor(), &[0.75; 2]);
        let second_moment = optimizer.state_dict()?.get("0.exp_avg_sq", device).unwrap();
        assert_within(1e-9, &second_moment.to_vec()?, &[0.001; 2]);
        Ok(())
    });
}

#[test]
fn frozen_parameters_have_no_state_until_a_refresh_takes_them_in() {
    on_every_device(|device| {
        let first_device = testing::oracle();
        let model = [parameter(&[1.0], [1], &first_device), parameter(&[1.0], [1], &first_device)];
        model.freeze("1")?;
        let mut optimizer = AdamW::new(&model)?.lr(0.1);
        optimizer.step(uniform_gradients(&model, 1.0));
        assert!(!optimizer.state_dict()?.names().any(|name| name.starts_with("1.")));

        model.unfreeze("1")?;
        model.to_device(device)?;
        optimizer.refresh()?;
        optimizer.step(uniform_gradients(&model, 1.0));
        assert_values(&model[0].tensor(), &[0.8]);
        assert_values(&model[1].tensor(), &[0.9]);
        Ok(())
    });
}

#[test]
#[should_panic(expected = "`bias` was moved or unfrozen")]
fn a_gradient_for_a_parameter_without_state_is_not_dropped_silently() {
    let model = Linear::new(1, 1, &testing::oracle()).unwrap();
    model.freeze("bias").unwrap();
    let mut optimizer = AdamW::new(&model).unwrap();
    model.unfreeze("bias").unwrap();
    optimizer.step(uniform_gradients(&model, 1.0));
}

#[test]
fn a_model_that_cannot_be_trained_is_refused() -> Result<()> {
    let scattered =
        [Linear::new(1, 1, &testing::oracle())?, Linear::new(1, 1, &testing::oracle())?];
    assert_error(AdamW::new(&scattered), &["`0.weight` and `1.weight`", "different devices"]);
    assert_error(AdamW::new(&scattered[0])?.group(Group::matching("head")), &["`head`"]);
    scattered.freeze("*")?;
    assert_error(AdamW::new(&scattered), &["no trainable parameter"]);
    Ok(())
}

#[test]
fn the_average_of_bf16_weights_is_kept_in_f32_and_copies_buffers() {
    on_every_device(|device| {
        let model = Tracked::new(device)?;
        model.layer.to_dtype(DType::BF16)?;
        let bias = model.layer.bias().unwrap();
        bias.assign(&Tensor::ones([3], DType::BF16, device));
        let mut average = WeightAverage::new(&model, 0.999)?;
        bias.assign(&Tensor::full([3], 2.0, DType::BF16, device));
        model.mean.assign(&floats(&[0.4, 1.7, 0.0], [3], device));
        model.batches.increment();
        model.warm.set(true);
        for _ in 0..100 {
            device.step(|| average.update())?;
        }
        let averaged = Tracked::new(device)?;
        averaged.load_state_dict(&average.state_dict()?)?;
        assert_values(&averaged.layer.bias().unwrap().tensor(), &[1.095207; 3]);
        assert_values(&averaged.mean.tensor(), &[0.4, 1.7, 0.0]);
        assert!(averaged.batches.get() == 1 && averaged.warm.get());
        Ok(())
    });
}
