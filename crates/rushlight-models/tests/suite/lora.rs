//! `rushlight::nn::Lora` on a model of the user's own.

use rushlight::nn::{Linear, Lora, Module};
use rushlight::optim::Sgd;
use rushlight::{Device, Result, Tensor};

use crate::{assert_fails, largest_difference};

#[derive(Module)]
struct Pair {
    first: Linear,
    very_first: Linear,
}

fn pair(device: &Device) -> Result<Pair> {
    Ok(Pair { first: Linear::new(3, 4, device)?, very_first: Linear::new(4, 2, device)? })
}

#[test]
fn adapters_start_as_nothing_learn_alone_and_merge() -> Result<()> {
    let device = Device::cpu()?;
    let (layer, x) = (Linear::new(3, 4, &device)?, Tensor::rand([5, 3], &device));
    let before = layer.forward(&x).to_vec::<f32>()?;
    let weight = layer.weight().tensor().to_bytes()?;
    Lora::new(2).dropout(0.5).apply(&layer)?;
    assert_eq!(layer.forward(&x).to_vec::<f32>()?, before);

    let mut optimizer = Sgd::new(&layer)?.lr(0.5);
    device.step(|| optimizer.step(layer.forward(&x).square().mean().backward()))?;
    assert_eq!(layer.weight().tensor().to_bytes()?, weight);
    let dropped = layer.forward(&x).to_vec::<f32>()?;
    layer.eval();
    let after = layer.forward(&x).to_vec::<f32>()?;
    assert!(after != before && after != dropped);

    let [(_, weight), (_, bias)] = &Lora::merged(&layer)?[..] else { panic!("two parameters") };
    assert!(largest_difference(&x.linear(weight, Some(bias)).to_vec()?, &after) < 1e-5);
    Ok(())
}

#[test]
fn targets_are_whole_names_and_a_mistake_changes_nothing() -> Result<()> {
    let model = pair(&Device::cpu()?)?;
    assert_fails(Lora::new(2).targets(["first", "last"]).apply(&model), "from first, very_first");
    assert_fails(Lora::new(0).apply(&model), "rank");
    assert_fails(Lora::new(2).alpha(f64::NAN).apply(&model), "alpha");
    assert!(model.named_parameters()?.iter().all(|(_, parameter)| parameter.is_trainable()));

    Lora::new(2).targets(["first"]).apply(&model)?;
    assert_eq!(model.num_parameters()?, 16 + 10 + 2 * (3 + 4));
    assert_fails(Lora::new(2).apply(&model), "already");
    Ok(())
}

#[test]
fn a_weight_is_merged_only_if_all_its_users_share_the_adapter() -> Result<()> {
    let device = Device::cpu()?;
    for lora in
        [Lora::new(2), Lora::new(2).targets(["first"]), Lora::new(2).targets(["very_first"])]
    {
        let first = Linear::new(3, 3, &device)?;
        let tied =
            Pair { very_first: Linear::from_parameters(first.weight().clone(), None)?, first };
        lora.apply(&tied)?;
        assert_fails(Lora::merged(&tied), "`very_first.weight` and `first.weight`");

        let first = Linear::new(3, 3, &device)?;
        let cloned = Pair { very_first: first.clone(), first };
        lora.apply(&cloned)?;
        assert_eq!(Lora::merged(&cloned)?.len(), 2);
    }
    Ok(())
}
