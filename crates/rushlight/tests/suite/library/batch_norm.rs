use rushlight::optim::WeightAverage;

use super::*;

fn assert_statistics(layer: &BatchNorm, mean: f32, variance: f32, batches: i64) {
    assert_values(&layer.running_mean().tensor(), &[mean]);
    assert_values(&layer.running_var().tensor(), &[variance]);
    assert_eq!(layer.num_batches_tracked().get(), batches);
}

#[test]
fn training_tracks_the_unbiased_variance_and_evaluation_uses_it() {
    on_every_device(|device| {
        let (layer, batch) = (BatchNorm::new(1, device)?, floats(&[2.0, 6.0], [2, 1], device));
        assert_values(&layer.forward(&batch), &[-0.999999, 0.999999]);
        assert_statistics(&layer, 0.4, 1.7, 1);
        layer.eval();
        assert_values(&layer.forward(&batch), &[1.22714, 4.294991]);
        assert_statistics(&layer, 0.4, 1.7, 1);
        Ok(())
    });
}

#[test]
fn the_weight_and_the_bias_get_their_gradients() {
    on_every_device(|device| {
        let (layer, batch) = (BatchNorm::new(1, device)?, floats(&[2.0, 6.0], [2, 1], device));
        let gradients = (layer.forward(&batch) * &batch).sum().backward();
        assert_values(gradients.get(layer.weight()).unwrap(), &[3.999995]);
        assert_values(gradients.get(layer.bias()).unwrap(), &[8.0]);
        Ok(())
    });
}

#[test]
fn a_batch_that_is_not_finite_leaves_the_statistics() {
    on_every_device(|device| {
        let layer = BatchNorm::new(1, device)?;
        layer.forward(&floats(&[f32::INFINITY, 6.0], [2, 1], device));
        assert_statistics(&layer, 0.0, 1.0, 1);
        Ok(())
    });
}

#[test]
#[should_panic(expected = "two values of each channel to train, not [1, 3, 1]")]
fn one_value_of_each_channel_cannot_train() {
    let device = Device::cpu().unwrap();
    BatchNorm::new(3, &device).unwrap().forward(&Tensor::rand([1, 3, 1], &device));
}

#[test]
fn an_average_copies_the_statistics_and_the_count() {
    on_every_device(|device| {
        let (layer, copy) = (BatchNorm::new(1, device)?, BatchNorm::new(1, device)?);
        let mut average = WeightAverage::new(&layer, 0.999)?;
        device.step(|| {
            layer.forward(&floats(&[2.0, 6.0], [2, 1], device));
            average.update();
        })?;
        copy.load_state_dict(&average.state_dict()?)?;
        assert_statistics(&copy, 0.4, 1.7, 1);
        Ok(())
    });
}

#[test]
fn training_steps_keep_nothing() {
    on_every_device(|device| {
        let (layer, batch) = (BatchNorm::new(2, device)?, Tensor::rand([4, 2], device));
        let mut optimizer = AdamW::new(&layer)?;
        super::memory::check_holds_steady(device, || {
            device.step(|| optimizer.step(layer.forward(&batch).relu().mean().backward())).map(drop)
        })
    });
}
