//! Adding up the gradients of each parameter's uses, and scattering those of sharded ones.

use std::collections::VecDeque;

use super::{Gradients, Tape};
use crate::engine::node::Kind;
use crate::{Parameter, Tensor, VariableId};

/// A sharded parameter's gradient stays whole while one of so many next uses of such parameters is
/// its own, as in a layer that goes by tiles. A tied table's is scattered at both ends of the model.
const PATIENCE: usize = 16;

pub(super) struct Arrivals<F> {
    gradients: Gradients,
    /// The uses of sharded parameters that the pass has not reached, each with its serial.
    coming: VecDeque<(u64, VariableId)>,
    /// This rank's own gradients of those, which are yet to be scattered.
    unscattered: Vec<(Parameter, Tensor)>,
    /// What is done to each gradient before it is given out or leaves this rank.
    finish: F,
}

impl<F: Fn(&Tensor) -> Tensor> Arrivals<F> {
    pub fn new(tape: &Tape, finish: F) -> Arrivals<F> {
        let coming = tape.iter().filter_map(|(tensor, recipe)| {
            let Kind::Parameter(parameter) = &recipe.kind else { return None };
            let parameter = parameter.upgrade().filter(|it| it.sharding().is_some())?;
            Some((tensor.0.serial, parameter.id()))
        });
        Arrivals {
            gradients: Gradients::new(),
            coming: coming.collect(),
            unscattered: Vec::new(),
            finish,
        }
    }

    /// Takes the `gradient` of one use of `parameter`, which is the node `used`.
    pub fn add(&mut self, parameter: &Parameter, used: &Tensor, gradient: &Tensor) {
        let gradient = gradient.to(parameter.dtype());
        if parameter.sharding().is_none() {
            let total = match self.gradients.get(parameter) {
                Some(earlier) => earlier + gradient,
                None => gradient,
            };
            return self.gradients.insert(parameter, total);
        }
        match self.unscattered.iter_mut().find(|(other, _)| other.id() == parameter.id()) {
            Some((_, earlier)) => *earlier = &*earlier + gradient,
            None => self.unscattered.push((parameter.clone(), gradient)),
        }
        while self.coming.pop_front_if(|(serial, _)| *serial >= used.0.serial).is_some() {}
        self.scatter();
    }

    /// Scatters the gradients that no use is about to add to.
    fn scatter(&mut self) {
        let is_coming = |id| self.coming.iter().take(PATIENCE).any(|&(_, other)| other == id);
        for (parameter, own) in self.unscattered.extract_if(.., |(it, _)| !is_coming(it.id())) {
            let placement = parameter.placement().expect("it is sharded");
            let sum = placement.sharding.scatter_sum(&(self.finish)(&own), placement.number);
            let mut sum = sum.to(own.dtype());
            if let Some(earlier) = self.gradients.own_part(&parameter) {
                sum = earlier + sum;
            }
            self.gradients.insert_own_part(&parameter, sum);
            self.gradients.lack_sums = true;
        }
    }

    pub fn into_gradients(mut self) -> Gradients {
        self.coming.clear();
        self.scatter();
        let whole = self.gradients.iter().filter(|(parameter, _)| parameter.sharding().is_none());
        let finished = Vec::from_iter(whole.map(|(it, own)| (it.clone(), (self.finish)(own))));
        for (parameter, gradient) in finished {
            self.gradients.insert(&parameter, gradient);
        }
        self.gradients
    }
}
