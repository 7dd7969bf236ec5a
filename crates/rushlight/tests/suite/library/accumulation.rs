use super::*;

/// The loss and gradient of shared logits over `micro_batches`, as a mean over all scored labels.
fn accumulate(
    accumulator: &mut Accumulator,
    logits: &Parameter,
    micro_batches: &[&[i64]],
) -> Result<(Tensor, Tensor)> {
    let device = logits.device();
    let scored = micro_batches.concat().iter().filter(|&&label| label >= 0).count();
    let backward = |labels: &[i64]| {
        let rows = logits.tensor().expand([labels.len(), 2]);
        let labels = Tensor::from_vec(labels.to_vec(), [labels.len()], &device);
        (rows.cross_entropy_per_label(&labels).sum() / scored as f64).backward()
    };
    let (last, others) = micro_batches.split_last().unwrap();
    for labels in others {
        device.step(|| accumulator.add(backward(labels)))?;
    }
    device.step(|| {
        let total = accumulator.finish(backward(last));
        (total.loss().unwrap().clone(), total.get(logits).unwrap().clone())
    })
}

#[test]
fn uneven_and_wholly_ignored_micro_batches_sum_like_one_batch() {
    on_every_device(|device| {
        let model = [parameter(&[0.0, 0.0], [1, 2], device)];
        let mut accumulator = Accumulator::new(&model)?;
        let cases: [(&[&[i64]], f32); 4] = [
            (&[&[0], &[1, 1, 1]], 0.25),
            (&[&[0, 1, 1, 1]], 0.25),
            (&[&[-100, -100], &[1, 1]], 0.5),
            (&[&[0], &[1], &[1], &[1]], 0.25),
        ];
        for (micro_batches, expected) in cases {
            let (loss, gradient) = accumulate(&mut accumulator, &model[0], micro_batches)?;
            assert_values(&loss, &[std::f32::consts::LN_2]);
            assert_values(&gradient, &[expected, -expected]);
        }
        Ok(())
    });
}

#[test]
fn any_number_of_micro_batches_reuses_the_plans_of_two() {
    on_every_device(|device| {
        let model = [parameter(&[0.0, 0.0], [1, 2], device)];
        let mut accumulator = Accumulator::new(&model)?;
        accumulate(&mut accumulator, &model[0], &[&[0], &[1]])?;
        let misses = device.stats().plan_misses();
        accumulate(&mut accumulator, &model[0], &[&[0], &[1], &[0], &[0]])?;
        assert_eq!(device.stats().plan_misses(), misses);
        Ok(())
    });
}

#[test]
fn finishing_alone_records_and_allocates_nothing() -> Result<()> {
    let device = Device::cpu()?;
    let model = Linear::new(4, 4, &device)?;
    let gradients = uniform_gradients(&model, 1.0);
    let usage = || (testing::live_nodes(&device), device.stats().live_bytes());
    let before = usage();
    let mut accumulator = Accumulator::new(&model)?;
    let total = accumulator.finish(gradients);
    assert!(usage() == before && total.get(model.weight()).is_some());
    Ok(())
}

#[test]
fn nothing_of_an_earlier_step_reaches_the_next() {
    on_every_device(|device| {
        let model = [[parameter(&[0.0], [1], device)], [parameter(&[0.0], [1], device)]];
        let mut accumulator = Accumulator::new(&model)?;
        accumulator.add(uniform_gradients(&model, f32::NAN));
        accumulator.clear();
        accumulator.add(uniform_gradients(&model[0], 1.0));
        accumulator.add(uniform_gradients(&model[1], 2.0));
        let total = accumulator.finish(uniform_gradients(&model[0], 4.0));
        assert_values(total.get(&model[0][0]).unwrap(), &[5.0]);
        assert_values(total.get(&model[1][0]).unwrap(), &[2.0]);

        accumulator.add(uniform_gradients(&model[0], 1.0));
        assert!(accumulator.finish(Gradients::new()).get(&model[1][0]).is_none());
        Ok(())
    });
}
