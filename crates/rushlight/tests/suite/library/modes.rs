use std::panic::{AssertUnwindSafe, catch_unwind};

use rushlight::nn::Registry;

use super::*;

fn modes(layers: &[Dropout]) -> Vec<bool> {
    layers.iter().map(Module::is_training).collect()
}

#[test]
fn train_and_eval_reach_the_whole_tree() -> Result<()> {
    let model = [vec![Dropout::new(0.5), Dropout::new(0.5)]];
    assert!(model.is_training());
    model.eval();
    assert!(!model.is_training() && modes(&model[0]) == [false, false]);
    model.train();
    model[0][0].eval();
    assert!(model.is_training() && modes(&model[0]) == [false, true]);

    let without_dropout = Tracked::new(&testing::oracle())?;
    without_dropout.eval();
    assert!(!without_dropout.is_training());
    Ok(())
}

#[test]
fn a_child_takes_the_mode_of_its_registry() -> Result<()> {
    let mut registry = Registry::new();
    registry.eval();
    registry.insert("early", vec![Dropout::new(0.5)])?;
    assert!(!registry.get::<Vec<Dropout>>("early").unwrap()[0].is_training());

    registry.train();
    let late = Dropout::new(0.5);
    late.eval();
    assert_error(registry.insert("early", late.clone()), &["is used twice"]);
    assert!(!late.is_training());
    registry.insert("late", late.clone())?;
    assert!(late.is_training());
    Ok(())
}

#[test]
fn no_grad_records_no_gradient_and_leaves_the_mode_alone() -> Result<()> {
    let device = testing::oracle();
    let (layer, input) = (Linear::new(1, 1, &device)?, floats(&[1.0], [1, 1], &device));
    assert!(no_grad(|| layer.is_training() && !layer.forward(&input).requires_grad()));
    let _guard = layer.scoped_eval();
    assert!(layer.forward(&input).requires_grad());
    Ok(())
}

#[test]
fn scoped_eval_gives_each_module_its_own_mode_back_even_on_a_panic() {
    let shared = Dropout::new(0.5);
    let model = [shared.clone(), Dropout::new(0.5), shared];
    model[1].eval();
    {
        let _outer = model.scoped_eval();
        drop(model.scoped_eval());
        assert_eq!(modes(&model), [false; 3]);
    }
    assert_eq!(modes(&model), [true, false, true]);

    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let _guard = model.scoped_eval();
        panic!("evaluation failed");
    }));
    assert!(outcome.is_err());
    assert_eq!(modes(&model), [true, false, true]);
}
