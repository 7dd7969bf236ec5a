//! Sums of gradients over several micro-batches.

use crate::nn::Module;
use crate::scope::Scope;
use crate::{DType, Gradients, Parameter, Result, Tensor, Variable, no_grad, on_host};

/// Sums a model's gradients and losses over the micro-batches of one optimizer step, in f32.
///
/// Call [`add`](Accumulator::add) for each micro-batch but the last and
/// [`finish`](Accumulator::finish) for the last, each in a `Device::step` of its own. That makes two
/// plans for any number of micro-batches. To get the mean over all their labels, divide each
/// summed loss by the total number of labels before `backward`.
///
/// It takes no memory until the first `add`, and then the host's if it was made [`on_host`].
///
/// ```
/// use rushlight::prelude::*;
///
/// let device = Device::cpu()?;
/// let model = Linear::new(8, 1, &device)?;
/// let (mut optimizer, mut accumulator) = (AdamW::new(&model)?, Accumulator::new(&model)?);
/// let quarter = || (model.forward(&Tensor::randn([16, 8], &device)).square().mean() / 4).backward();
/// for _ in 0..3 {
///     device.step(|| accumulator.add(quarter()))?;
/// }
/// device.step(|| optimizer.step(accumulator.finish(quarter())))?;
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Debug)]
pub struct Accumulator {
    sums: Vec<(Parameter, Sum)>,
    loss: Sum,
    has_started: bool,
    /// As in [`Gradients`].
    lack_sums: bool,
    is_on_host: bool,
}

impl Accumulator {
    /// An empty accumulator for the parameters of `model`.
    pub fn new(model: &(impl Module + ?Sized)) -> Result<Accumulator> {
        let parameters = model.named_parameters()?.into_iter();
        let sums = parameters.map(|(_, parameter)| (parameter, Sum::default())).collect();
        Ok(Accumulator {
            sums,
            loss: Sum::default(),
            has_started: false,
            lack_sums: false,
            is_on_host: Scope::current().on_host,
        })
    }

    /// Adds a micro-batch to the sums.
    pub fn add(&mut self, gradients: Gradients) {
        let has_started = std::mem::replace(&mut self.has_started, true);
        let terms =
            self.sums.iter_mut().map(|(parameter, sum)| (sum, gradients.own_part(parameter)));
        self.lack_sums |= gradients.lack_sums;
        let mut keep: Option<Tensor> = None;
        for (sum, term) in terms.chain([(&mut self.loss, gradients.loss().cloned())]) {
            let Some(term) = term.map(|term| term.detach().to(DType::F32)) else { continue };
            let earlier = on_host(self.is_on_host, || sum.storage_for(&term));
            if has_started && !sum.is_filled {
                sum.store(&term);
                continue;
            }
            // Whether to start over is a run-time value, so the first call shares the others' plan.
            let keep = keep.get_or_insert_with(|| {
                Tensor::full([], f64::from(has_started), DType::F32, term.device()).gt(0.0)
            });
            sum.store(&keep.select(&(earlier + &term), &term));
        }
    }

    /// The sums with the last micro-batch, for an optimizer's step. The accumulator is empty again.
    pub fn finish(&mut self, last: Gradients) -> Gradients {
        if !self.has_started {
            return last;
        }
        let mut totals = Gradients::new();
        totals.lack_sums = self.lack_sums || last.lack_sums;
        no_grad(|| {
            for (parameter, sum) in &self.sums {
                if let Some(total) = sum.plus(last.own_part(parameter).as_ref()) {
                    totals.insert_own_part(parameter, total);
                }
            }
            if let Some(total) = self.loss.plus(last.loss()) {
                totals.set_loss(total);
            }
        });
        self.clear();
        totals
    }

    /// Forgets what was added. After a failed `Device::step`, call this and start the step over.
    pub fn clear(&mut self) {
        (self.has_started, self.lack_sums) = (false, false);
        for sum in self.sums.iter_mut().map(|(_, sum)| sum).chain([&mut self.loss]) {
            sum.is_filled = false;
            sum.unplaced = None;
        }
    }
}

#[derive(Debug, Default)]
struct Sum {
    variable: Option<Variable>,
    /// The sum while there is no memory for a variable. The step then reports the shortage.
    unplaced: Option<Tensor>,
    is_filled: bool,
}

impl Sum {
    fn value(&self) -> Option<Tensor> {
        self.unplaced.clone().or_else(|| self.variable.as_ref().map(Variable::tensor))
    }

    /// What the sum's storage holds, after making it fit `term`.
    fn storage_for(&mut self, term: &Tensor) -> Tensor {
        let zeros = || Tensor::zeros(term.shape(), DType::F32, term.device());
        self.variable.take_if(|old| old.device() != *term.device() || old.shape() != term.shape());
        if self.variable.is_none() && self.unplaced.is_none() {
            self.variable = Variable::new(&zeros()).ok();
        }
        self.value().unwrap_or_else(zeros)
    }

    fn store(&mut self, value: &Tensor) {
        self.is_filled = true;
        match &self.variable {
            Some(variable) => variable.assign(value),
            None => self.unplaced = Some(value.clone()),
        }
    }

    fn plus(&self, last: Option<&Tensor>) -> Option<Tensor> {
        let sum = if self.is_filled { self.value() } else { None };
        match (sum, last) {
            (Some(sum), Some(last)) => Some(sum + last),
            (sum, last) => sum.or_else(|| last.cloned()),
        }
    }
}
