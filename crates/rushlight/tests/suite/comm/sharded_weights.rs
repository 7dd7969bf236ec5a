//! Sharded parameters against whole ones.

use std::ops::Range;

use rushlight::comm::{Communicator, DataParallel};
use rushlight::nn::{Lora, Snapshot, StateDict};
use rushlight::optim::{LossScale, Optimizer, UpdateRule, WeightAverage};
use rushlight::prelude::*;
use rushlight::{FourBit, Result, Sharding, on_host, sharded, testing};

use super::data_parallel::{ROWS, assert_near, share};
use super::{cpus, on_devices, on_ranks, options};
use crate::support::assert_error;

/// No number of ranks divides these, and the last of four gets nothing of a block.
const TOKENS: usize = 11;
const WIDTH: usize = 3;

/// Its table is also its head.
#[derive(Module)]
pub struct Network {
    table: Embedding,
    blocks: Vec<Linear>,
}

impl Network {
    pub fn new(ranks: Option<&Sharding>, device: &Device) -> Result<Network> {
        device.seed(0);
        sharded(ranks, || {
            let table = Embedding::new(TOKENS, WIDTH, device)?;
            let sizes = [[WIDTH, 7], [7, WIDTH]].into_iter().cycle().take(18);
            let blocks = sizes.map(|[inputs, outputs]| Linear::new(inputs, outputs, device));
            Ok(Network { table, blocks: blocks.collect::<Result<_>>()? })
        })
    }

    pub fn summed_loss(&self, step: usize, rows: Range<usize>) -> Tensor {
        let ids = |shift: usize| {
            let ids = rows.clone().map(|row| ((5 * row + step + shift) % TOKENS) as i64);
            Tensor::from_vec(ids.collect(), [rows.len()], &self.table.weight().device())
        };
        let mut x = self.table.forward(&ids(0));
        for (number, pair) in self.blocks.chunks(2).enumerate() {
            let block = || &x + pair[1].forward(&pair[0].forward(&x).tanh()).to(DType::F32) * 0.5;
            x = if number % 2 == 0 { recompute(block) } else { block() };
        }
        x.linear(&self.table.weight().tensor(), None).cross_entropy_per_label(&ids(1)).sum()
    }
}

/// The losses, the norms and the final state of three steps, on one rank or sharded among those of `comm`.
fn trained<R: UpdateRule>(
    comm: Option<&Communicator>,
    device: &Device,
    prepare: impl Fn(&Network) -> Result<Optimizer<R>>,
    backward: impl Fn(&dyn Fn() -> Tensor, usize) -> Gradients,
) -> Result<StateDict> {
    let model = Network::new(comm.map(Communicator::sharding), device)?;
    let (mut optimizer, mut sums) = (prepare(&model)?, Accumulator::new(&model)?);
    let mut parallel = comm.map(|comm| DataParallel::new(comm, &model)).transpose()?;
    let (Range { start, end }, mut found) = (comm.map_or(0..ROWS, share), Vec::new());
    for step in 0..3 {
        let Some(parallel) = &mut parallel else {
            found.push(device.step(|| {
                let gradients = backward(&|| model.summed_loss(step, 0..ROWS) / ROWS as f64, 1);
                let loss = gradients.loss().unwrap().clone();
                Tensor::stack(&[&loss, optimizer.step(gradients).grad_norm()], 0)
            })?);
            continue;
        };
        // A rank with one row has nothing left for its second pass.
        let weighted = |rows: Range<usize>, weight: f64| {
            backward(&|| model.summed_loss(step, rows.clone()) * weight, rows.len())
        };
        let (second, weight) = if end > start + 1 { (start + 1..end, 1.0) } else { (0..1, 0.0) };
        device.step(|| sums.add(weighted(start..start + 1, 1.0)))?;
        let (gradients, _) =
            parallel.gradients(end - start, || sums.finish(weighted(second, weight)))?;
        let loss = gradients.loss().unwrap().clone();
        found.push(Tensor::stack(
            &[&loss, parallel.update(&mut optimizer, gradients)?.grad_norm()],
            0,
        ));
    }
    let mut state = model.state_dict()?;
    state.insert("losses and norms", &Tensor::stack(&found, 0))?;
    let of_optimizer = optimizer.state_dict()?;
    for name in of_optimizer.names() {
        state.insert(name, &of_optimizer.get(name, device).unwrap())?;
    }
    Ok(state)
}

fn compare<R: UpdateRule>(
    comm: &Communicator,
    prepare: impl Fn(&Network) -> Result<Optimizer<R>>,
    backward: impl Fn(&dyn Fn() -> Tensor, usize) -> Gradients,
) -> Result<()> {
    let [alone, among] =
        [None, Some(comm)].map(|it| trained(it, comm.device(), &prepare, &backward));
    assert_near(&among?, &alone?)
}

fn plain(loss: &dyn Fn() -> Tensor, _: usize) -> Gradients {
    loss().backward()
}

pub fn check_against_one_rank(comm: &Communicator) -> Result<()> {
    compare(comm, |model| Ok(AdamW::new(model)?.lr(0.01).weight_decay(0.1).clip(0.5)), plain)
}

#[test]
fn two_three_and_four_ranks_take_the_steps_of_one() {
    (2..=4).for_each(|size| drop(on_ranks(size, check_against_one_rank)));
}

#[test]
fn ranks_on_any_devices_take_the_same_steps() {
    for device in testing::devices().into_iter().filter(|it| it.info().id() != "oracle") {
        on_devices(&[device, Device::cpu().unwrap()], options(), |comm| {
            check_against_one_rank(&comm).unwrap()
        });
    }
}

#[test]
fn a_rule_of_whole_matrices_and_a_scale_that_differs_by_rank_change_nothing() {
    on_ranks(3, |comm| {
        compare(comm, |model| Ok(Muon::new(model)?.lr(0.001)), plain)?;
        let scale = LossScale::new(comm.device())?;
        compare(
            comm,
            |model| Ok(Sgd::new(model)?.lr(0.05)),
            |loss, terms| scale.backward(&loss(), terms),
        )
    });
}

#[test]
fn adapters_on_shares_of_four_bits_take_the_steps_of_one_rank() {
    let adapted = |model: &Network| {
        for weight in model.blocks.iter().map(Linear::weight) {
            weight.pack(&FourBit::round(&weight.tensor())?)?;
        }
        sharded(model.table.weight().sharding().as_ref(), || Lora::new(2).apply(model))?;
        let trained = model.named_parameters()?.into_iter().filter(|it| it.1.is_trainable());
        assert!(trained.map(|it| it.1.sharding()).all(|sharding| sharding.is_none()));
        Ok(Sgd::new(model)?.lr(0.05))
    };
    on_ranks(3, |comm| compare(comm, adapted, plain));
}

#[test]
fn a_weight_is_gathered_in_the_type_of_its_product_and_may_wait_on_the_host() {
    on_devices(&[testing::cramped(), testing::cramped()], options(), |comm| {
        let device = comm.device();
        // Only on a small device is so small a weight worth the trip.
        device.size_plans_for(Some(1 << 24));
        let [whole, shares] = [None, Some(comm.sharding())].map(|ranks| {
            device.seed(0);
            let layer = on_host(true, || sharded(ranks, || Linear::new(301, 203, device))).unwrap();
            assert!(device.stats().host_bytes() >= 4 * 30_552);
            let x = Tensor::randn([4, 301], device);
            device.step(|| autocast(DType::BF16, || layer.forward(&x))).unwrap()
        });
        let plan = testing::last_plan(device);
        assert!(
            plan.collectives == 1 && plan.text.contains("all-gather [bf16 2 of 30552]"),
            "{}",
            plan.text
        );
        assert_eq!(shares.to_bytes().unwrap(), whole.to_bytes().unwrap());
    });
}

#[test]
fn copies_of_a_sharded_model_are_sharded_and_need_no_other_rank() -> Result<()> {
    let (device, ranks) = (Device::cpu()?, Sharding::planned(1, 4));
    let model = sharded(Some(&ranks), || Linear::without_bias(100, 100, &device))?;
    assert_eq!((model.weight().own_range(), device.stats().live_bytes()), (2504..5008, 10_016));
    let (_snapshot, mut average) = (Snapshot::of(&model)?, WeightAverage::new(&model, 0.5)?);
    device.step(|| average.update())?;
    model.to_dtype(DType::BF16)?;
    assert!(device.stats().live_bytes() <= 36_000, "{:?}", device.stats());
    assert_error(model.state_dict(), &["the other ranks are only planned"]);
    Ok(())
}

#[test]
fn a_ranks_peak_is_its_share_two_blocks_and_its_activations() {
    // Sixteen blocks of a Llama's proportions, with a number of elements that no count of ranks divides.
    const SIZES: [[usize; 2]; 5] = [[67, 67], [67, 67], [67, 235], [235, 67], [67, 67]];
    let block: usize = SIZES.iter().map(|[inputs, outputs]| 4 * inputs * outputs).sum();
    for size in 2..=4 {
        let peaks = on_ranks(size, |comm| {
            let device = comm.device();
            let layers = SIZES.iter().cycle().take(16 * SIZES.len());
            let layers =
                layers.map(|&[inputs, outputs]| Linear::without_bias(inputs, outputs, device));
            let model = sharded(Some(comm.sharding()), || layers.collect::<Result<Vec<_>>>())?;
            let (parallel, mut optimizer) = (DataParallel::new(comm, &model)?, AdamW::new(&model)?);
            device.step(|| {
                let x = model
                    .iter()
                    .fold(Tensor::randn([2, 67], device), |x, it| it.forward(&x).tanh());
                optimizer.step(parallel.sum(x.square().sum().backward()))
            })?;
            Ok(device.stats().peak_bytes() as usize)
        });
        // The weights, their gradients and two moments.
        let (own, activations) = (4 * 16 * block / size, 16 * 2 * 4 * (4 * 67 + 235));
        let bound = own + 2 * block + activations;
        assert!(
            peaks.iter().all(|&peak| peak > own && peak < bound + bound / 20),
            "{peaks:?}, {bound}"
        );
    }
}

#[test]
fn a_weight_is_gathered_while_earlier_ones_compute_and_again_for_the_backward_pass() -> Result<()> {
    let (device, ranks) = (testing::dry_run(), Sharding::planned(0, 8));
    let layers = (0..12).map(|_| Linear::without_bias(512, 512, &device));
    let model = sharded(Some(&ranks), || layers.collect::<Result<Vec<_>>>())?;
    let (parallel, mut optimizer) = (DataParallel::planned(&ranks, &model)?, AdamW::new(&model)?);
    device.step(|| {
        let x = model.iter().fold(Tensor::randn([64, 512], &device), |x, it| it.forward(&x).tanh());
        optimizer.step(parallel.sum(x.square().sum().backward()))
    })?;
    let plan = testing::last_plan(&device);
    // Each sets out two weights ahead. The last five are still whole when the backward pass needs them.
    let (forward, backward) = plan.matmuls_before_gathers.split_at(12);
    assert_eq!(forward, [0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9]);
    assert_eq!(backward, [10, 11, 22, 24, 26, 28]);
    // Each gradient leaves at once, and the loss and the norm follow.
    assert_eq!(plan.matmuls_before_sums, [14, 16, 18, 20, 22, 24, 26, 28, 30, 32, 34, 35, 35, 35]);
    assert_eq!(plan.state_copies, 0);
    Ok(())
}

#[test]
fn ranks_that_use_different_weights_are_refused() {
    on_devices(&cpus(2), options(), |comm| {
        let model = Network::new(Some(comm.sharding()), comm.device()).unwrap();
        let total = |block: usize| model.blocks[block].weight().tensor().sum().item::<f32>();
        total(0).unwrap();
        assert_error(total(2 * comm.rank()), &["ranks 0 and 1 disagree", "same steps"]);
    });
}

#[test]
fn a_rank_that_never_takes_the_step_is_an_error_within_the_timeout() {
    let (hurried, met) =
        (options().timeout(std::time::Duration::from_secs(2)), std::sync::Barrier::new(2));
    on_devices(&cpus(2), hurried, |comm| {
        let model = Network::new(Some(comm.sharding()), comm.device()).unwrap();
        comm.wait_until_ready().unwrap();
        let loss = (comm.rank() == 0).then(|| model.summed_loss(0, 0..1).item::<f32>());
        met.wait();
        if let Some(loss) = loss {
            assert_error(loss, &["all-gather", "timed out", "waiting for rank 1"]);
        }
    });
}

#[test]
#[should_panic(expected = "through `DataParallel`")]
fn an_optimizer_refuses_gradients_of_which_only_some_are_summed() {
    let model = Network::new(Some(&Sharding::planned(0, 2)), &Device::cpu().unwrap()).unwrap();
    Sgd::new(&model).unwrap().step(model.summed_loss(0, 0..1).backward());
}
