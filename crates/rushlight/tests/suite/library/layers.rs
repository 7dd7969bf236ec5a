use rushlight::nn::Lora;

use super::*;

#[test]
fn layers_start_as_in_pytorch() {
    on_every_device(|device| {
        let linear = Linear::new(16, 400, device)?;
        for values in [linear.weight().tensor(), linear.bias().unwrap().tensor()] {
            assert_within(0.01, &[values.min().item()?, values.max().item()?], &[-0.25, 0.25]);
            assert!(values.abs().max().item::<f32>()? <= 0.25);
        }
        let table = Embedding::new(100, 100, device)?.weight().tensor();
        assert_within(0.05, &[table.mean().item()?, table.square().mean().item()?], &[0.0, 1.0]);
        let norm = LayerNorm::new(2, device)?.eps(3.0);
        assert_values(&norm.forward(&floats(&[1.0, 3.0], [1, 2], device)), &[-0.5, 0.5]);
        Ok(())
    });
}

#[test]
fn a_linear_layer_takes_its_weight_output_first() {
    on_every_device(|device| {
        let weight = parameter(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [3, 2], device);
        let bias = parameter(&[10.0, 20.0, 30.0], [3], device);
        let layer = Linear::from_parameters(weight.clone(), Some(bias.clone()))?;
        assert_values(&layer.forward(&floats(&[1.0, 2.0], [1, 2], device)), &[15.0, 31.0, 47.0]);
        assert_error(Linear::from_parameters(bias, None), &["not [3]"]);
        assert_error(Linear::from_parameters(weight.clone(), Some(weight)), &["[3, 2] and [3, 2]"]);
        Ok(())
    });
}

#[test]
fn dropout_acts_only_in_training() {
    on_every_device(|device| {
        let (layer, ones) = (Dropout::new(0.75), Tensor::ones([4000], DType::F32, device));
        let dropped = layer.forward(&ones);
        assert!(dropped.to_vec::<f32>()?.iter().all(|value| [0.0, 4.0].contains(value)));
        assert_within(0.1, &[dropped.mean().item()?], &[1.0]);
        layer.eval();
        let random_state = device.random_state();
        assert_eq!(layer.forward(&ones).to_vec::<f32>()?, [1.0; 4000]);
        assert_eq!(device.random_state(), random_state);
        Ok(())
    });
}

#[test]
fn a_tied_weight_gets_the_gradient_of_both_uses_and_one_update() {
    on_every_device(|device| {
        let table = Embedding::new(2, 2, device)?;
        table.weight().load(&floats(&[1.0, 2.0, 3.0, 4.0], [2, 2], device))?;
        let head = Linear::from_parameters(table.weight().clone(), None)?;
        let mut optimizer = Sgd::new(&[&table as &dyn Module, &head])?.lr(1.0);
        let ids = Tensor::from_vec(vec![0_i64], [1], device);
        let gradients = head.forward(&table.forward(&ids)).sum().backward();
        assert_values(gradients.get(head.weight()).unwrap(), &[5.0, 8.0, 1.0, 2.0]);
        optimizer.step(gradients);
        assert_values(&table.weight().tensor(), &[-4.0, -6.0, 2.0, 2.0]);
        Ok(())
    });
}

#[test]
fn an_adapters_change_has_the_name_of_its_weight() -> Result<()> {
    let layer = Linear::new(2, 2, &testing::oracle())?;
    Lora::new(1).apply(&layer)?;
    assert_eq!(names(Lora::changes(&layer)?), ["weight"]);
    assert_eq!(names(Lora::changes(&[&layer])?), ["0.weight"]);
    Ok(())
}
