//! A moving average of a model's weights.

use std::fmt;

use super::below_one;
use crate::nn::{Buffer, Counter, Entry, Flag, Module, Stateful, Tree};
use crate::{DType, Parameter, Result, no_grad};

/// An exponential moving average of a model's parameters, kept in f32 so that small moves count.
/// Buffers, counters and flags are copied, not averaged.
///
/// Its state has the model's names, so `other.load_state_dict(&average.state_dict()?)` gives a
/// model the averaged weights.
pub struct WeightAverage {
    decay: f64,
    pairs: Vec<(String, Pair)>,
}

/// An entry of the model, and its counterpart in the average.
enum Pair {
    Parameter(Parameter, Buffer),
    Buffer(Buffer, Buffer),
    Counter(Counter, Counter),
    Flag(Flag, Flag),
}

impl WeightAverage {
    /// An average that starts at the model's present state. Each update keeps the share `decay` of it.
    ///
    /// # Panics
    /// If `decay` is negative or not below 1.
    #[track_caller]
    pub fn new(model: &(impl Module + ?Sized), decay: f64) -> Result<WeightAverage> {
        let decay = below_one("an average's decay", decay);
        let mut pairs = Vec::new();
        for (path, entry) in model.tree()?.entries() {
            let pair = match entry {
                Entry::Parameter(source) => {
                    let value = source.tensor().to(DType::F32);
                    Pair::Parameter(
                        source.clone(),
                        Buffer::among(source.sharding().as_ref(), &value)?,
                    )
                }
                Entry::Buffer(source) if source.is_persistent() => {
                    Pair::Buffer(source.clone(), Buffer::new(&source.tensor())?)
                }
                Entry::Counter(source) => Pair::Counter(source.clone(), Counter::new(source.get())),
                Entry::Flag(source) => Pair::Flag(source.clone(), Flag::new(source.get())),
                Entry::Buffer(_) | Entry::Module(_) => continue,
            };
            pairs.push((path, pair));
        }
        Ok(WeightAverage { decay, pairs })
    }

    /// Records a move toward the model's present state. Call it after the optimizer's step, in the
    /// same `Device::step`.
    pub fn update(&mut self) {
        no_grad(|| {
            for (_, pair) in &self.pairs {
                match pair {
                    Pair::Parameter(source, mean) => {
                        let [earlier, present] = [mean.tensor(), source.tensor().to(DType::F32)]
                            .map(|it| mean.variable.own_part(&it));
                        mean.assign(
                            &mean.variable.whole_of(earlier.lerp(&present, 1.0 - self.decay)),
                        );
                    }
                    Pair::Buffer(source, copy) => {
                        copy.assign(&source.tensor().to(copy.variable.dtype()));
                    }
                    Pair::Counter(source, copy) => copy.set(source.get()),
                    Pair::Flag(source, copy) => copy.set(source.get()),
                }
            }
        });
    }
}

impl Stateful for WeightAverage {
    fn state_tree(&self) -> Result<Tree<'_>> {
        Tree::flat::<Self>(self.pairs.iter().map(|(path, pair)| {
            let entry = match pair {
                Pair::Parameter(_, own) | Pair::Buffer(_, own) => Entry::Buffer(own),
                Pair::Counter(_, own) => Entry::Counter(own),
                Pair::Flag(_, own) => Entry::Flag(own),
            };
            (path.clone(), entry)
        }))
    }
}

impl fmt::Debug for WeightAverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeightAverage").field("decay", &self.decay).finish_non_exhaustive()
    }
}
