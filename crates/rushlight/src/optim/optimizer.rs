//! What all optimizers share: groups, clipping, the gate on bad steps, and named state.

use std::collections::HashMap;
use std::fmt;

use rushlight_ir::ops::ReduceOp;
use smallvec::smallvec;

use super::member::{Member, Overrides, State, step_count};
use super::{Group, StepSettings, UpdateRule, non_negative};
use crate::error::invalid;
use crate::nn::{Buffer, Counter, Entry, Module, Outline, Stateful, Tree};
use crate::{
    DType, Device, Gradients, Parameter, Result, Sharding, StepOutput, Tensor, Variable, autocast,
    no_grad,
};

/// Updates a model's parameters by the rule `R`. [`AdamW`](super::AdamW), [`Adam`](super::Adam),
/// [`Sgd`](super::Sgd) and [`Muon`](super::Muon) are this type with a built-in rule.
///
/// Its state is f32 whatever the parameters are, and [`Stateful`] saves it by parameter path.
/// A setting that is negative or not finite panics.
pub struct Optimizer<R> {
    pub(super) rule: R,
    outline: Outline,
    members: Vec<Member>,
    groups: Vec<Group>,
    /// An `f64`, in a form that is saved with the rest of the state.
    lr_bits: Counter,
    weight_decay: f64,
    max_norm: f64,
    /// The steps that were applied. The host learns too late which those are.
    steps: Buffer,
    /// The ranks that share the state of the parameters that are themselves whole.
    sharding: Option<Sharding>,
}

/// What a step found. Both tensors have rank 0, and reading them waits for the step.
#[derive(Clone, Debug)]
pub struct StepReport {
    grad_norm: Tensor,
    applied: Tensor,
}

impl StepReport {
    /// The norm of all gradients together, before clipping, as an f32.
    pub fn grad_norm(&self) -> &Tensor {
        &self.grad_norm
    }

    /// False if the loss or the norm was not finite, so that no parameter and no state changed.
    pub fn applied(&self) -> &Tensor {
        &self.applied
    }
}

impl StepOutput for StepReport {
    fn tensors<'a>(&'a self, tensors: &mut Vec<&'a Tensor>) {
        tensors.extend([&self.grad_norm, &self.applied]);
    }
}

impl<R: UpdateRule> Optimizer<R> {
    /// An optimizer of `model`'s trainable parameters, with a learning rate of 1e-3, no weight decay
    /// and no clipping. Frozen parameters get no state.
    pub fn with_rule(model: &(impl Module + ?Sized), rule: R) -> Result<Optimizer<R>> {
        let tree = model.tree()?;
        let mut members = Vec::new();
        for (node, entry) in tree.distinct() {
            if let Entry::Parameter(parameter) = entry {
                let (path, parameter) = (tree.outline.path(node), parameter.clone());
                members.push(Member {
                    node,
                    path,
                    parameter,
                    overrides: Overrides::default(),
                    state: None,
                });
            }
        }
        let device = common_device(&members)?;
        let mut optimizer = Optimizer {
            rule,
            steps: step_count(&device)?,
            outline: tree.outline,
            members,
            groups: Vec::new(),
            lr_bits: Counter::default(),
            weight_decay: 0.0,
            max_norm: f64::INFINITY,
            sharding: Sharding::ambient(&device),
        };
        optimizer.allocate_state(None)?;
        Ok(optimizer.lr(1e-3))
    }

    /// Catches up with a model that was moved to another device or had parameters unfrozen.
    pub fn refresh(&mut self) -> Result<()> {
        let device = common_device(&self.members)?;
        self.steps.move_to(&device)?;
        for state in self.members.iter().filter_map(|member| member.state.as_ref()) {
            state.move_to(&device)?;
        }
        self.allocate_state(Some(&self.steps.tensor()))
    }

    fn allocate_state(&mut self, missed_steps: Option<&Tensor>) -> Result<()> {
        for Member { parameter, state, .. } in &mut self.members {
            if state.is_none() && parameter.is_trainable() {
                let (names, own) = (self.rule.state_names(parameter), parameter.sharding());
                let sharding = own.as_ref().or(self.sharding.as_ref());
                *state = Some(State::new(parameter, names, sharding, missed_steps)?);
            }
        }
        Ok(())
    }

    /// Sets the learning rate.
    #[must_use]
    #[track_caller]
    pub fn lr(mut self, lr: f64) -> Self {
        self.set_lr(lr);
        self
    }

    /// Changes the learning rate, which compiles nothing anew.
    #[track_caller]
    pub fn set_lr(&mut self, lr: f64) {
        self.lr_bits.set(non_negative("a learning rate", lr).to_bits().cast_signed());
    }

    /// The learning rate that was last set or loaded.
    pub fn current_lr(&self) -> f64 {
        f64::from_bits(self.lr_bits.get().cast_unsigned())
    }

    /// Sets the weight decay of parameters with two or more dimensions. The others have none,
    /// unless a [`Group`] gives them some.
    #[must_use]
    #[track_caller]
    pub fn weight_decay(self, decay: f64) -> Self {
        Optimizer { weight_decay: non_negative("weight decay", decay), ..self }
    }

    /// Scales the gradients down where their joint norm exceeds `max_norm`. 0 turns this off.
    #[must_use]
    #[track_caller]
    pub fn clip(self, max_norm: f64) -> Self {
        let is_off = max_norm == f64::INFINITY || non_negative("the largest norm", max_norm) == 0.0;
        Optimizer { max_norm: if is_off { f64::INFINITY } else { max_norm }, ..self }
    }

    /// Gives some parameters settings of their own. Where groups overlap, each setting comes from
    /// the last group that has it. A group that selects no parameter is an error.
    pub fn group(mut self, group: Group) -> Result<Self> {
        let selected = self.outline.select(&group.pattern)?;
        let position = self.groups.len();
        for Member { overrides, .. } in
            self.members.iter_mut().filter(|member| selected[member.node])
        {
            if group.lr_scale.is_some() {
                overrides.lr = Some(position);
            }
            if group.weight_decay.is_some() {
                overrides.weight_decay = Some(position);
            }
        }
        self.groups.push(group);
        Ok(self)
    }

    /// Records one update. A parameter that is frozen or has no gradient is left alone, and the
    /// gradients of other models are ignored. If the loss or the gradients' norm is not finite,
    /// nothing changes.
    ///
    /// # Panics
    /// If the model was moved or unfrozen without a call of [`Optimizer::refresh`], or if it is
    /// [sharded](crate::sharded) and the gradients have not been through a `DataParallel`.
    #[track_caller]
    pub fn step(&mut self, gradients: Gradients) -> StepReport {
        assert!(
            !gradients.lack_sums,
            "take a sharded model's gradients through `DataParallel`, or its ranks drift apart"
        );
        let device = self.steps.variable.device();
        for Member { path, parameter, state, .. } in &self.members {
            let is_current = state.is_some() && parameter.device() == device;
            assert!(
                is_current || !parameter.is_trainable() || gradients.get(parameter).is_none(),
                "`{path}` was moved or unfrozen after its optimizer was made: call `refresh` first"
            );
        }
        no_grad(|| autocast(DType::F32, || self.record_step(&gradients, &device)))
    }

    fn record_step(&self, gradients: &Gradients, device: &Device) -> StepReport {
        let grad_of = |Member { parameter, .. }: &Member| match gradients.get(parameter) {
            Some(grad) if parameter.is_trainable() => Some(grad.to(DType::F32)),
            _ => None,
        };
        let grads: Vec<Option<Tensor>> = self.members.iter().map(grad_of).collect();
        let present = self.members.iter().zip(&grads);
        let grad_norm = joint_norm(
            present.filter_map(|(it, grad)| Some((&it.parameter, grad.as_ref()?))),
            device,
        );
        let applied = match gradients.loss() {
            Some(loss) => grad_norm.is_finite() & loss.sum().is_finite(),
            None => grad_norm.is_finite(),
        };
        let clip_scale = (self.max_norm / (&grad_norm + 1e-6)).minimum(1.0);
        let (steps, increment) = (self.steps.tensor(), applied.to(DType::I32));
        let step = steps.to(DType::F32) + 1.0;

        let mut shared = HashMap::new();
        for (member, grad) in self.members.iter().zip(grads) {
            let Some(state) = &member.state else { continue };
            let Some(grad) = grad else {
                state.has_missed.set(true);
                state.missed_steps.assign(&(state.missed_steps.tensor() + &increment));
                continue;
            };
            let own;
            let coefficients = if state.has_missed.get() {
                let own_step = (&steps - state.missed_steps.tensor()).to(DType::F32) + 1.0;
                own = self.coefficients(member, own_step);
                &own
            } else {
                let group = (member.overrides, decays_by_default(member));
                shared.entry(group).or_insert_with(|| self.coefficients(member, step.clone()))
            };

            let sharding = if self.rule.is_elementwise() {
                member.parameter.sharding().or_else(|| state.sharding())
            } else {
                None
            };
            let value = Variable::tensor(&member.parameter);
            let own = |whole: Tensor| match &sharding {
                Some(ranks) => ranks.share_of(&whole),
                None => whole,
            };
            // Assigning to a sharded variable takes the share back, so only the others are gathered.
            let whole = |own: Tensor| match &sharding {
                Some(ranks) => ranks.gather(&own, value.shape(), None),
                None => own,
            };
            let mut new = Vec::from_iter(state.tensors.iter().map(|(_, it)| own(it.tensor())));
            let grad = own(grad) * &clip_scale;
            let updated =
                self.rule.update(coefficients, &own(value.to(DType::F32)), &grad, &mut new);
            member.parameter.assign_if(&applied, &whole(updated.to(value.dtype())));
            for ((_, buffer), new) in state.tensors.iter().zip(new) {
                buffer.variable.assign_if(&applied, &whole(new));
            }
        }
        self.steps.assign(&(steps + increment));
        StepReport { grad_norm, applied }
    }

    fn coefficients(&self, member: &Member, step: Tensor) -> R::Coefficients {
        let lr_scale = member.overrides.lr.and_then(|group| self.groups[group].lr_scale);
        let decay = member.overrides.weight_decay.and_then(|group| self.groups[group].weight_decay);
        let default_decay = if decays_by_default(member) { self.weight_decay } else { 0.0 };
        self.rule.coefficients(&StepSettings {
            lr: self.current_lr() * lr_scale.unwrap_or(1.0),
            weight_decay: decay.unwrap_or(default_decay),
            step,
        })
    }
}

fn decays_by_default(member: &Member) -> bool {
    member.parameter.shape().len() >= 2
}

fn joint_norm<'a>(
    grads: impl Iterator<Item = (&'a Parameter, &'a Tensor)>,
    device: &Device,
) -> Tensor {
    let sum = |all: Tensor| all.reduce(ReduceOp::Sum, smallvec![1; all.rank()]).reshape([1]);
    let (mut squares, mut of_shares, mut among) = (Vec::new(), Vec::new(), None);
    for (parameter, grad) in grads {
        let own = sum(parameter.own_part(grad).square());
        match parameter.sharding() {
            Some(ranks) => {
                of_shares.push(own);
                among = Some(ranks);
            }
            None => squares.push(own),
        }
    }
    if let Some(ranks) = among {
        squares.push(ranks.sum(&sum(Tensor::cat(&of_shares, 0))));
    }
    if squares.is_empty() {
        return Tensor::zeros([], DType::F32, device);
    }
    Tensor::cat(&squares, 0).sum().sqrt()
}

fn common_device(members: &[Member]) -> Result<Device> {
    let mut trainable = members.iter().filter(|member| member.parameter.is_trainable());
    let first = trainable.next().ok_or_else(|| invalid("the model has no trainable parameter"))?;
    let device = first.parameter.device();
    match trainable.find(|member| member.parameter.device() != device) {
        None => Ok(device),
        Some(other) => Err(invalid(format!(
            "`{}` and `{}` are on different devices: move the model to one",
            first.path, other.path
        ))),
    }
}

impl<R> Stateful for Optimizer<R> {
    fn state_tree(&self) -> Result<Tree<'_>> {
        let mut entries = vec![
            ("step".to_owned(), Entry::Buffer(&self.steps)),
            ("lr_bits".to_owned(), Entry::Counter(&self.lr_bits)),
        ];
        for Member { path, state, .. } in &self.members {
            let own = state.iter().flat_map(State::entries);
            entries.extend(own.map(|(name, entry)| (format!("{path}.{name}"), entry)));
        }
        Tree::flat::<Self>(entries)
    }
}

impl<R: UpdateRule + fmt::Debug> fmt::Debug for Optimizer<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Optimizer")
            .field("rule", &self.rule)
            .field("lr", &self.current_lr())
            .field("weight_decay", &self.weight_decay)
            .field("groups", &self.groups)
            .finish_non_exhaustive()
    }
}
