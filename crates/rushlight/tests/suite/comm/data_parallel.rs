//! Data-parallel steps against those of one rank.

use std::ops::Range;

use rushlight::comm::{Communicator, DataParallel};
use rushlight::nn::StateDict;
use rushlight::prelude::*;
use rushlight::{Result, testing};

use super::{cpus, on_devices, on_ranks, options};
use crate::support::assert_error;

pub const ROWS: usize = 7;
const WIDTH: usize = 5;

fn network(seed: u64, device: &Device) -> Result<Vec<Linear>> {
    device.seed(seed);
    (0..4).map(|_| Linear::new(WIDTH, WIDTH, device)).collect()
}

fn summed_loss(model: &[Linear], step: usize, rows: Range<usize>, device: &Device) -> Tensor {
    let values = (rows.start * WIDTH..rows.end * WIDTH).map(|at| ((at + 3 * step) as f32).sin());
    let inputs = Tensor::from_vec(values.collect(), [rows.len(), WIDTH], device);
    (model.iter().fold(inputs, |x, layer| layer.forward(&x).tanh()) - 0.5).square().sum()
}

fn adam(model: &Vec<Linear>) -> Result<AdamW> {
    Ok(AdamW::new(model)?.lr(0.01).clip(0.5))
}

pub fn share(comm: &Communicator) -> Range<usize> {
    comm.rank() * ROWS / comm.size()..(comm.rank() + 1) * ROWS / comm.size()
}

pub fn assert_near(actual: &StateDict, expected: &StateDict) -> Result<()> {
    assert!(actual.names().eq(expected.names()));
    let host = testing::oracle();
    for name in expected.names() {
        let values =
            |state: &StateDict| state.get(name, &host).unwrap().to(DType::F32).to_vec::<f32>();
        let (actual, expected) = (values(actual)?, values(expected)?);
        let is_near = actual.iter().zip(&expected).all(|(a, e)| (a - e).abs() < 1e-5);
        assert!(is_near, "{name} is {actual:?}, not {expected:?}");
    }
    Ok(())
}

/// Whole and sharded, on uneven shares, with accumulation and clipping.
pub fn check_against_one_rank(comm: &Communicator) -> Result<()> {
    let device = comm.device();
    let (alone, mut losses) = (network(0, device)?, Vec::new());
    let mut reference = adam(&alone)?;
    for step in 0..4 {
        let loss = device.step(|| {
            let loss = summed_loss(&alone, step, 0..ROWS, device) / ROWS as f64;
            reference.step(loss.backward());
            loss
        })?;
        losses.push(loss.item::<f32>()?);
    }
    for is_sharded in [false, true] {
        let model = network(comm.rank() as u64, device)?;
        let (mut parallel, mut sums) =
            (DataParallel::new(comm, &model)?, Accumulator::new(&model)?);
        let mut optimizer =
            if is_sharded { parallel.shard(|| adam(&model)) } else { adam(&model) }?;
        for (step, expected) in losses.iter().enumerate() {
            let Range { start, end } = share(comm);
            let backward = |rows| summed_loss(&model, step, rows, device).backward();
            device.step(|| sums.add(backward(start..start + 1)))?;
            let (gradients, count) =
                parallel.gradients(end - start, || sums.finish(backward(start + 1..end)))?;
            let loss = gradients.loss().unwrap().clone();
            parallel.update(&mut optimizer, gradients)?;
            assert!((loss.item::<f32>()? - expected).abs() < 1e-5);
            assert_eq!(count.item::<f32>()?, ROWS as f32);

            // A checkpoint's way out of the shards and into new ones.
            if is_sharded && step == 1 {
                let saved = comm.gather_state(&optimizer)?.map(|it| it.state_dict()).transpose()?;
                optimizer = parallel.shard(|| adam(&model))?;
                let blank = comm.gather_state(&optimizer)?;
                assert_eq!([blank.is_some(), saved.is_some()], [comm.rank() == 0; 2]);
                if let (Some(blank), Some(saved)) = (&blank, &saved) {
                    blank.load_state_dict(saved)?;
                }
                comm.scatter_state(blank.as_ref(), &optimizer)?;
            }
        }
        assert_near(&model.state_dict()?, &alone.state_dict()?)?;
        let (own, whole) =
            (optimizer.store_shares(&std::env::temp_dir())?, reference.state_dict()?);
        assert_eq!(
            own.get("0.weight.exp_avg", device).unwrap().numel() < WIDTH * WIDTH,
            is_sharded
        );
        if let Some(gathered) = comm.gather_state(&optimizer)? {
            assert_near(&gathered.state_dict()?, &whole)?;
        }
    }
    Ok(())
}

pub fn check_a_bad_step(comm: &Communicator) -> Result<()> {
    let (device, mut applied) = (comm.device(), Vec::new());
    let model = network(0, device)?;
    let (mut parallel, mut optimizer) = (DataParallel::new(comm, &model)?, adam(&model)?);
    for step in 1..=3 {
        // Adding spoils only the loss, and leaves the gradients finite.
        let offset = if (step, comm.rank()) == (2, 1) { f64::NAN } else { 0.0 };
        let backward = || (summed_loss(&model, step, share(comm), device) + offset).backward();
        let (gradients, _) = parallel.gradients(share(comm).len(), backward)?;
        applied.push(parallel.update(&mut optimizer, gradients)?.applied().item::<bool>()?);
    }
    assert_eq!(applied, [true, false, true]);
    assert_eq!(optimizer.state_dict()?.get("step", device).unwrap().item::<i32>()?, 2);
    let weights = model.state_dict()?.get("0.weight", device).unwrap().to_vec::<f32>()?;
    assert!(weights.iter().all(|weight| weight.is_finite()));
    comm.agree("the weights", &format!("{weights:?}"))?.wait()
}

#[test]
fn two_and_three_ranks_take_the_steps_of_one() {
    on_ranks(2, check_against_one_rank);
    on_ranks(3, check_against_one_rank);
}

#[test]
fn a_loss_that_is_not_finite_on_one_rank_is_skipped_by_all() {
    on_ranks(2, check_a_bad_step);
}

#[test]
fn ranks_with_unequal_data_average_over_examples_and_end_together() {
    let shares: [&[&[f32]]; 2] = [&[&[1.0, 2.0], &[1.0], &[2.0]], &[&[3.0], &[1.0]]];
    let ends = on_ranks(2, |comm| {
        let device = comm.device();
        let weight = Parameter::new(&Tensor::ones([1], DType::F32, device))?;
        let model = [weight.clone()];
        let (mut parallel, mut optimizer) = (DataParallel::new(comm, &model)?, Sgd::new(&model)?);
        let mut slopes = Vec::new();
        loop {
            let batch = shares[comm.rank()].get(slopes.len()).copied().unwrap_or(&[]);
            let (gradients, count) = parallel.gradients(batch.len(), || match batch {
                [] => Gradients::new(),
                _ => {
                    let x = Tensor::from_vec(batch.to_vec(), [batch.len()], device);
                    (weight.tensor() * x).square().sum().backward()
                }
            })?;
            if count.item::<f32>()? == 0.0 {
                return Ok((slopes, weight.tensor().item::<f32>()?));
            }
            slopes.push(gradients.get(&weight).unwrap().item::<f32>()?);
            parallel.update(&mut optimizer, gradients)?;
        }
    });
    assert_eq!((&ends[0], ends[0].0.len()), (&ends[1], 3));
    // The mean of the ranks' means would be 11.5.
    assert!((ends[0].0[0] - 28.0 / 3.0).abs() < 1e-5, "{ends:?}");
}

#[test]
fn ranks_with_different_models_are_refused() {
    on_devices(&cpus(2), options(), |comm| {
        let model = Linear::new(2, 3 + comm.rank(), comm.device()).unwrap();
        assert_error(DataParallel::new(&comm, &model), &["bias: f32 [3]", "bias: f32 [4]"]);
    });
}

#[test]
fn buckets_are_finished_while_the_backward_pass_goes_on() {
    on_ranks(1, |comm| {
        let (device, model) = (comm.device(), network(0, comm.device())?);
        let (mut parallel, mut sums) =
            (DataParallel::new(comm, &model)?, Accumulator::new(&model)?);
        let backward = || summed_loss(&model, 0, 0..ROWS, device).backward();
        device.step(|| sums.add(backward()))?;
        parallel.gradients(2 * ROWS, || sums.finish(backward()))?;
        // Four products forward, and backward two for each layer but the first.
        let plan = testing::last_plan(device);
        assert_eq!((plan.matmuls, plan.state_copies), (11, 0));
        // The count of examples goes first.
        assert_eq!(plan.matmuls_before_sums[..4], [0, 6, 8, 10]);
        Ok(())
    });
}

#[test]
fn sharding_leaves_a_frozen_matrix_frozen_on_every_rank() {
    let trainable = on_ranks(2, |comm| {
        let model = network(0, comm.device())?;
        let mut parallel = DataParallel::new(comm, &model)?;
        model[1].weight().set_trainable(false);
        let state = parallel.shard(|| adam(&model))?.store_shares(&std::env::temp_dir())?;
        let has_state = |layer| state.names().any(|name| name == format!("{layer}.weight.exp_avg"));
        assert_eq!([0, 1, 2, 3].map(has_state), [true, false, true, true]);
        Ok(Vec::from_iter(model.iter().map(|layer| layer.weight().is_trainable())))
    });
    assert_eq!(trainable, [[true, false, true, true]; 2]);
}
