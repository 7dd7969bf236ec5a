//! Reverse-mode differentiation. A backward pass computes nothing: it records more graph.

mod arrivals;
mod attention;
mod custom;
mod delta;
mod gradients;
mod groups;
mod images;
mod recompute;
mod rules;
mod sum;

use rushlight_ir::graph::{Op, Source};
use rustc_hash::{FxHashMap, FxHashSet};

use self::arrivals::Arrivals;
pub(crate) use self::custom::CustomRule;
pub use self::custom::custom_gradient;
pub use self::gradients::Gradients;
use self::recompute::Copies;
pub(crate) use self::recompute::Region;
pub use self::recompute::{recompute, recompute_around_attention};
use self::sum::{GradientSum, sum_to};
use crate::engine::node::{Kind, Recipe, Tracking};
use crate::scope::Scope;
use crate::{DType, Tensor};

/// Tracked nodes with their recipes, latest first.
type Tape = Vec<(Tensor, Recipe)>;

impl Tensor {
    /// Whether a backward pass from here would reach a trainable parameter, or a tensor from
    /// [`Tensor::requiring_grad`].
    pub fn requires_grad(&self) -> bool {
        self.0.state().tracking == Tracking::Tracked
    }

    /// The same values, as a tensor that [`Tensor::grad`] can be asked about. Gradients still flow
    /// on to whatever this one was computed from.
    #[track_caller]
    pub fn requiring_grad(&self) -> Tensor {
        self.check_float("requiring_grad");
        let value = if self.requires_grad() { self.clone() } else { self.detach() };
        value.alias(Kind::Watched, Tracking::Tracked)
    }

    /// The gradients of this one-element loss. What they needed of the forward pass is let go.
    ///
    /// # Panics
    /// If the loss depends on no trainable parameter, if an op on the way has no gradient rule, or
    /// if an earlier `backward` went through the same tensors.
    #[track_caller]
    pub fn backward(&self) -> Gradients {
        self.backward_with(Tensor::clone)
    }

    /// With `finish` applied to each gradient, before any is summed over ranks.
    #[track_caller]
    pub(crate) fn backward_with(&self, finish: impl Fn(&Tensor) -> Tensor) -> Gradients {
        let tape = self.tape();
        let gradients = self.by_parameters(&tape, false, finish);
        for (tensor, recipe) in &tape {
            if !matches!(recipe.kind, Kind::Parameter(_) | Kind::Watched) {
                tensor.0.spend();
            }
        }
        gradients
    }

    /// Like [`Tensor::backward`], but keeps the graph: it can be gone through again, and the
    /// gradients can themselves be differentiated.
    #[track_caller]
    pub fn backward_with_graph(&self) -> Gradients {
        self.by_parameters(&self.tape(), true, Tensor::clone)
    }

    /// The gradient of this one-element tensor by each of `inputs`, which come from
    /// [`Tensor::requiring_grad`]. The graph is kept, and outside [`no_grad`](crate::no_grad) the
    /// gradients can themselves be differentiated.
    ///
    /// ```
    /// # use rushlight::prelude::*;
    /// # let device = Device::cpu()?;
    /// let x = Tensor::full([], 2.0, DType::F32, &device).requiring_grad();
    /// let [slope] = (&x * &x * &x).grad([&x]);
    /// let [curvature] = slope.grad([&x]);
    /// assert_eq!((slope.item::<f32>()?, curvature.item::<f32>()?), (12.0, 12.0));
    /// # Ok::<(), rushlight::Error>(())
    /// ```
    ///
    /// # Panics
    /// If an input is not from `requiring_grad`, or this tensor does not depend on it.
    #[track_caller]
    pub fn grad<const N: usize>(&self, inputs: [&Tensor; N]) -> [Tensor; N] {
        let mut tape = self.tape();
        let mut followers = FxHashSet::default();
        for (position, input) in inputs.iter().enumerate() {
            let recipe = input.0.state().recipe.clone();
            let is_watched = matches!(recipe, Some(Recipe { kind: Kind::Watched, .. }));
            assert!(is_watched, "grad: input {position} is not a result of requiring_grad");
            followers.insert(input.0.serial);
        }
        for (tensor, recipe) in tape.iter().rev() {
            if recipe.args.iter().any(|arg| followers.contains(&arg.0.serial)) {
                followers.insert(tensor.0.serial);
            }
        }
        tape.retain(|(tensor, _)| followers.contains(&tensor.0.serial));

        let mut found = FxHashMap::default();
        self.differentiate(&tape, Scope::current().tracks_gradients, |tensor, _, gradient| {
            found.insert(tensor.0.serial, gradient);
        });
        if let Some(unused) = inputs.iter().position(|input| !found.contains_key(&input.0.serial)) {
            panic!("grad: the result does not depend on input {unused}, {:?}", inputs[unused]);
        }
        inputs.map(|input| found[&input.0.serial].clone())
    }

    #[track_caller]
    fn tape(&self) -> Tape {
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
        tape.sort_unstable_by_key(|(tensor, _)| std::cmp::Reverse(tensor.0.serial));
        tape
    }

    #[track_caller]
    fn by_parameters(
        &self,
        tape: &Tape,
        tracks_gradients: bool,
        finish: impl Fn(&Tensor) -> Tensor,
    ) -> Gradients {
        let is_trainable = tape.iter().any(|(_, recipe)| matches!(recipe.kind, Kind::Parameter(_)));
        assert!(is_trainable, "backward: the loss depends on no trainable parameter");
        let (loss, mut arrivals) = (self.detach(), Arrivals::new(tape, finish));
        self.differentiate(tape, tracks_gradients, |used, kind, gradient| {
            if let Kind::Parameter(parameter) = kind
                && let Some(parameter) = parameter.upgrade()
            {
                arrivals.add(&parameter, used, &gradient);
            }
        });
        let mut gradients = arrivals.into_gradients();
        gradients.set_loss(loss);
        gradients
    }

    /// Gives `arrive` the gradient of each use of a parameter and of each watched tensor.
    #[track_caller]
    fn differentiate(
        &self,
        tape: &Tape,
        tracks_gradients: bool,
        mut arrive: impl FnMut(&Tensor, &Kind, Tensor),
    ) {
        let mut sums: FxHashMap<u64, GradientSum> = FxHashMap::default();
        let seed = Tensor::ones(self.shape(), self.dtype(), self.device());
        sums.entry(self.0.serial).or_default().add(seed);
        let mut copies = Copies::default();

        let scope = Scope { tracks_gradients, autocast: DType::F32, ..Scope::current() };
        for (tensor, Recipe { kind, args }) in tape {
            let gradient_of = Some(Source {
                backward: true,
                recomputed: false,
                in_block: false,
                ..tensor.0.source
            });
            let _scope = Scope { gradient_of, ..scope }.enter();
            let Some(gradient) = sums.remove(&tensor.0.serial).and_then(|sum| sum.total(tensor))
            else {
                continue;
            };
            let (values, result) = (copies.of_all(args), copies.of(tensor));
            let results = match kind {
                Kind::Op(Op::Slice { axis, start }) => {
                    sums.entry(args[0].0.serial).or_default().add_slice(*axis, *start, gradient);
                    continue;
                }
                Kind::Op(op) => match rules::gradients(op, &values, result, &gradient) {
                    Some(results) => results,
                    None => panic!("{op:?}, recorded by {}, has no gradient rule", tensor.0.source),
                },
                Kind::Custom(rule) => rule.gradients(&values, result, &gradient),
                Kind::Recomputed(region) => {
                    copies.record(&args[0], *region);
                    vec![Some(gradient)]
                }
                Kind::Watched => {
                    arrive(tensor, kind, gradient.clone());
                    vec![Some(gradient)]
                }
                Kind::Parameter(_) => {
                    arrive(tensor, kind, gradient);
                    continue;
                }
                Kind::Collective(_) => {
                    panic!("the gradient of a sharded parameter has no gradient rule")
                }
                Kind::Detach | Kind::Version => unreachable!("these are never tracked"),
            };
            for (arg, result) in args.iter().zip(results) {
                if let Some(result) = result
                    && arg.requires_grad()
                {
                    let result = sum_to(&result, arg.shape()).to(arg.dtype());
                    sums.entry(arg.0.serial).or_default().add(result);
                }
            }
        }
    }
}
