//! Reverse-mode differentiation. A backward pass computes nothing: it records more graph.

mod gradients;
mod rules;
mod sum;

use rushlight_ir::graph::{Op, Source};
use rustc_hash::{FxHashMap, FxHashSet};

pub use self::gradients::Gradients;
use self::sum::GradientSum;
use crate::engine::node::{Kind, Recipe, Tracking};
use crate::scope::Scope;
use crate::{DType, Tensor};

impl Tensor {
    /// Whether a backward pass from here would reach a trainable parameter.
    pub fn requires_grad(&self) -> bool {
        self.0.state().tracking == Tracking::Tracked
    }

    /// The gradients of this one-element loss. What they needed of the forward pass is let go.
    ///
    /// # Panics
    /// If the loss depends on no trainable parameter, if an op on the way has no gradient rule, or
    /// if an earlier `backward` went through the same tensors.
    #[track_caller]
    pub fn backward(&self) -> Gradients {
        let tape = self.tape();
        let gradients = self.differentiate(&tape, false);
        for (tensor, recipe) in &tape {
            if matches!(recipe.kind, Kind::Op(_)) {
                tensor.0.spend();
            }
        }
        gradients
    }

    /// Like [`Tensor::backward`], but keeps the graph: it can be gone through again, and the
    /// gradients can themselves be differentiated.
    #[track_caller]
    pub fn backward_with_graph(&self) -> Gradients {
        self.differentiate(&self.tape(), true)
    }

    /// The tracked nodes behind this one, latest first.
    #[track_caller]
    fn tape(&self) -> Vec<(Tensor, Recipe)> {
        assert!(self.numel() == 1, "backward needs a loss of one element, not {self:?}");
        let mut tape = Vec::new();
        let mut seen = FxHashSet::default();
        let mut stack = vec![self.clone()];
        while let Some(tensor) = stack.pop() {
            let state = tensor.0.state();
            match (state.tracking, &state.recipe) {
                (Tracking::Spent, _) => panic!(
                    "backward has already gone through the tensor from {} or one before it: \
                     detach it, or use backward_with_graph the first time",
                    tensor.0.source
                ),
                (Tracking::Tracked, Some(recipe)) => {
                    stack.extend(recipe.args.iter().filter(|a| seen.insert(a.0.serial)).cloned());
                    tape.push((tensor.clone(), recipe.clone()));
                }
                _ => {}
            }
        }
        assert!(!tape.is_empty(), "backward: the loss depends on no trainable parameter");
        tape.sort_unstable_by_key(|(tensor, _)| std::cmp::Reverse(tensor.0.serial));
        tape
    }

    #[track_caller]
    fn differentiate(&self, tape: &[(Tensor, Recipe)], tracks_gradients: bool) -> Gradients {
        let mut gradients = Gradients::new();
        gradients.set_loss(self.detach());
        let mut sums: FxHashMap<u64, GradientSum> = FxHashMap::default();
        let seed = Tensor::ones(self.shape(), self.dtype(), self.device());
        sums.entry(self.0.serial).or_default().add(seed);

        let scope = Scope { tracks_gradients, autocast: DType::F32, ..Scope::current() };
        for (tensor, Recipe { kind, args }) in tape {
            let gradient_of = Some(Source { backward: true, ..tensor.0.source });
            let _scope = Scope { gradient_of, ..scope }.enter();
            let Some(gradient) = sums.remove(&tensor.0.serial).and_then(|sum| sum.total(tensor))
            else {
                continue;
            };
            match kind {
                Kind::Op(Op::Slice { axis, start }) => {
                    sums.entry(args[0].0.serial).or_default().add_slice(*axis, *start, gradient);
                }
                Kind::Op(op) => {
                    let Some(results) = rules::gradients(op, args, tensor, &gradient) else {
                        panic!("{op:?}, recorded by {}, has no gradient rule", tensor.0.source);
                    };
                    for (arg, result) in args.iter().zip(results) {
                        if let Some(result) = result.filter(|_| arg.requires_grad()) {
                            let result = rules::sum_to(&result, arg.shape()).to(arg.dtype());
                            sums.entry(arg.0.serial).or_default().add(result);
                        }
                    }
                }
                Kind::Parameter(parameter) => {
                    let Some(parameter) = parameter.upgrade() else { continue };
                    let mut total = gradient.to(parameter.dtype());
                    if let Some(earlier) = gradients.get(&parameter) {
                        total = earlier + total;
                    }
                    gradients.insert(&parameter, total);
                }
                Kind::Detach | Kind::Version => unreachable!("these are never tracked"),
            }
        }
        gradients
    }
}
