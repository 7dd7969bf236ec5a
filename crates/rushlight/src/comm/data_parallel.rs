//! Data-parallel training: every rank has a share of each batch.

use super::Communicator;
use super::buckets::{Bucket, arrange};
use crate::error::invalid;
use crate::nn::Stateful;
use crate::optim::{Optimizer, StepReport, UpdateRule};
use crate::{DType, Device, Gradients, Parameter, Result, Sharding, Tensor, no_grad, sharded};

/// Averages a model's gradients over the examples of all ranks. The model may be [`sharded`].
///
/// The sums are steps of the backward pass's plan. On CUDA with NCCL, each runs on the communicator's
/// stream as soon as its gradients exist, while that pass goes on.
///
/// ```
/// use rushlight::comm::{self, Communicator, DataParallel, Options};
/// use rushlight::prelude::*;
///
/// # let (device, transport) = (Device::cpu()?, comm::threads(1).remove(0));
/// let comm = Communicator::new(transport, &device, Options::new())?;
/// let model = Linear::new(4, 1, &device)?;
/// let mut parallel = DataParallel::new(&comm, &model)?;
/// let mut optimizer = AdamW::new(&model)?;
///
/// let rows = Tensor::randn([8, 4], &device); // this rank's share
/// let (gradients, _) = parallel.gradients(8, || model.forward(&rows).square().sum().backward())?;
/// parallel.update(&mut optimizer, gradients)?;
/// comm.close()?;
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Debug)]
pub struct DataParallel {
    /// Planned ranks have none.
    comm: Option<Communicator>,
    ranks: Sharding,
    device: Device,
    buckets: Vec<Bucket>,
    /// The trainable parameters whose gradients a backward pass sums by itself.
    sharded: Vec<Parameter>,
    frozen: Vec<(String, Parameter)>,
}

impl DataParallel {
    /// Gives `model` rank 0's state, but for what is sharded. All ranks call this together. Those whose
    /// models differ in layout are refused.
    pub fn new(comm: &Communicator, model: &dyn Stateful) -> Result<DataParallel> {
        let parameters = model.state_tree()?.parameters().into_iter();
        let names = Vec::from_iter(parameters.filter(|it| it.1.is_trainable()).map(|it| it.0));
        comm.agree("the trainable parameters", &names.join("\n"))?.wait()?;
        let planned = DataParallel::planned(comm.sharding(), model)?;
        comm.broadcast_state(model, 0)?;
        Ok(DataParallel { comm: Some(comm.clone()), ..planned })
    }

    /// The same among [planned](Sharding::planned) ranks, to draft their steps on a stand-in.
    pub fn planned(ranks: &Sharding, model: &dyn Stateful) -> Result<DataParallel> {
        let (trainable, frozen): (Vec<_>, Vec<_>) =
            model.state_tree()?.parameters().into_iter().partition(|(_, it)| it.is_trainable());
        let first =
            trainable.first().ok_or_else(|| invalid("the model has no trainable parameter"))?;
        let (ranks, device) = (ranks.clone(), first.1.device());
        let (sharded, whole) =
            trainable.into_iter().map(|it| it.1).partition(|it| it.sharding().is_some());
        Ok(DataParallel { comm: None, ranks, device, buckets: arrange(whole), sharded, frozen })
    }

    /// The optimizer that `build` makes, of whose state each rank holds a share although the parameters
    /// are whole (ZeRO stage 1). All ranks keep the state of the vectors. Rank 0 alone can save and load it
    /// through [`Communicator::gather_state`] and [`Communicator::scatter_state`].
    pub fn shard<R: UpdateRule>(
        &mut self,
        build: impl FnOnce() -> Result<Optimizer<R>>,
    ) -> Result<Optimizer<R>> {
        sharded(Some(&self.ranks), build)
    }

    /// Records the sums over all ranks of their `own` gradients and losses, as part of any step. A
    /// trainable parameter without a gradient counts as having zeros, so freeze unused ones.
    ///
    /// # Panics
    /// If a parameter has been unfrozen.
    #[track_caller]
    pub fn sum(&self, own: Gradients) -> Gradients {
        if let Some((path, _)) = self.frozen.iter().find(|(_, it)| it.is_trainable()) {
            panic!("`{path}` was unfrozen after `DataParallel::new`: make another");
        }
        no_grad(|| {
            let totals = self.buckets.iter().map(|it| it.sum(&own, &self.ranks, &self.device));
            let (totals, mut sums) = (Vec::from_iter(totals), Gradients::new());
            for (bucket, total) in self.buckets.iter().zip(&totals) {
                bucket.unpack(total, &mut sums);
            }
            for parameter in &self.sharded {
                let zeros = || Tensor::zeros(parameter.shape(), DType::F32, &self.device);
                sums.insert(parameter, own.get(parameter).cloned().unwrap_or_else(zeros));
            }
            sums
        })
    }

    /// Runs `backward` as a step. It returns the gradients of the *sum* of the losses of this
    /// rank's `count` examples. The result is the gradients and the loss of the *mean* over all
    /// ranks' examples, and their number as an f32.
    ///
    /// Under accumulation, return [`Accumulator::finish`](crate::optim::Accumulator::finish) here,
    /// with the count of all micro-batches. A rank without data gives 0 and [`Gradients::new`], or
    /// if the model is sharded the gradients of a loss that is weighted by 0.
    ///
    /// # Panics
    /// Inside another step, or if a parameter has been unfrozen.
    #[track_caller]
    pub fn gradients(
        &mut self,
        count: usize,
        backward: impl FnOnce() -> Gradients,
    ) -> Result<(Gradients, Tensor)> {
        assert!(!crate::scope::Scope::current().in_step, "`gradients` is a step of its own");
        let mut parameters = Vec::new();
        let (means, loss, count) = self.step(|| {
            let count = self.ranks.sum(&Tensor::full([], count as f64, DType::F32, &self.device));
            let (sums, weight) = (self.sum(backward()), 1.0 / count.maximum(1.0));
            parameters.extend(sums.iter().map(|(parameter, _)| parameter.clone()));
            let means = sums.iter().map(|(it, sum)| it.own_part(sum).detach() * &weight);
            (Vec::from_iter(means), sums.loss().expect("it was summed") * &weight, count)
        })?;
        let mut gradients = Gradients::new();
        for (parameter, mean) in parameters.iter().zip(means) {
            gradients.insert_own_part(parameter, mean);
        }
        gradients.set_loss(loss);
        Ok((gradients, count))
    }

    /// Steps `optimizer`, as a step of its own. If only its state is sharded, the ranks then gather
    /// the parameters that each has updated a share of.
    pub fn update<R: UpdateRule>(
        &mut self,
        optimizer: &mut Optimizer<R>,
        gradients: Gradients,
    ) -> Result<StepReport> {
        self.step(|| optimizer.step(gradients))
    }

    /// A step whose failure leaves this rank behind the others, who must not wait for it.
    fn step<T: crate::StepOutput>(&self, record: impl FnOnce() -> T) -> Result<T> {
        let result = self.device.step(record);
        if let (Err(error), Some(comm)) = (&result, &self.comm) {
            comm.abort(error.clone());
        }
        result
    }
}
