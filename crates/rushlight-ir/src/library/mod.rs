//! The ops that a back end runs with a library or a kernel of its own.
//!
//! Each lists its operands once. Lowering, footprints, the arena, printing and the profiler work
//! from that list, and a back end asks a [`Call`] for an operand by its [`Role`]. Matmul is not
//! among them, since passes rewrite it.

mod attention;
mod collective;
mod convolution;
mod custom;
mod delta;
mod grouped;
mod indexing;
mod operand;
mod packed;
mod paged;

use std::fmt;
use std::sync::Arc;

pub use self::attention::{AttentionOptions, AttentionProblem};
pub use self::collective::{Collective, Pattern, Peers};
pub use self::delta::{DeltaRule, DeltaRuleGrad, DeltaSteps};
pub use self::grouped::{GroupedOuter, GroupedProduct};
pub use self::indexing::{IndexAdd, PutRows, Sort};
pub use self::operand::{Form, HeadOrder, Heads, Location, Operand, Role, Use};
pub use self::packed::{FourBits, PackedProduct};
pub use self::paged::PagedAttention;
use crate::convolution::ConvolutionProblem;
use crate::custom::CustomKernel;
use crate::place::Place;

/// What a library op says about itself. It prints as one line without addresses.
pub trait LibraryOp: fmt::Display {
    /// All that it touches: its arguments in the order of its node's, and its results in the
    /// order of their parts.
    fn operands(&self) -> Vec<Operand>;

    /// The arithmetic of its matrix products.
    fn flops(&self) -> u64 {
        0
    }

    /// Whether its results are parts of its node, which is otherwise itself the one result.
    fn has_parts(&self) -> bool {
        false
    }

    /// The least memory traffic that it needs.
    fn bytes(&self) -> u64 {
        let passes = |operand: &Operand| if operand.usage == Use::Updated { 2 } else { 1 };
        self.operands().iter().map(|operand| passes(operand) * operand.bytes()).sum()
    }
}

/// A library op with its sizes and settings.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Library {
    Attention(AttentionProblem),
    AttentionGrad(AttentionProblem),
    Convolution(ConvolutionProblem),
    PagedAttention(PagedAttention),
    PackedProduct(PackedProduct),
    GroupedProduct(GroupedProduct),
    GroupedOuter(GroupedOuter),
    DeltaRule(DeltaRule),
    DeltaRuleGrad(DeltaRuleGrad),
    DeltaSteps(DeltaSteps),
    IndexAdd(IndexAdd),
    PutRows(PutRows),
    Sort(Sort),
    Collective(Collective),
    Custom(Arc<CustomKernel>),
}

impl Library {
    /// Asks the op about itself.
    pub fn describe<T>(&self, ask: impl FnOnce(&dyn LibraryOp) -> T) -> T {
        match self {
            Library::Attention(problem) => ask(&attention::Forward(*problem)),
            Library::AttentionGrad(problem) => ask(&attention::Gradient(*problem)),
            Library::Convolution(problem) => ask(problem),
            Library::IndexAdd(add) => ask(add),
            Library::PutRows(put) => ask(put),
            Library::PagedAttention(attention) => ask(attention),
            Library::PackedProduct(product) => ask(product),
            Library::GroupedProduct(op) => ask(op),
            Library::GroupedOuter(op) => ask(op),
            Library::DeltaRule(op) => ask(op),
            Library::DeltaRuleGrad(op) => ask(op),
            Library::DeltaSteps(op) => ask(op),
            Library::Sort(sort) => ask(sort),
            Library::Collective(op) => ask(op),
            Library::Custom(kernel) => ask(&**kernel),
        }
    }

    /// See [`LibraryOp::operands`].
    pub fn operands(&self) -> Vec<Operand> {
        self.describe(|op| op.operands())
    }

    /// The operands that it fills without reading them.
    pub(crate) fn results(&self) -> impl Iterator<Item = Operand> + use<> {
        self.operands().into_iter().filter(|operand| operand.usage == Use::Written)
    }

    pub(crate) fn updates_in_place(&self) -> bool {
        self.operands().iter().any(|operand| operand.usage == Use::Updated)
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe(|op| op.fmt(f))
    }
}

/// A library op, and where each of its operands lies.
#[derive(Clone, Debug)]
pub struct Call {
    /// What it computes.
    pub op: Library,
    operands: Vec<(Operand, Location)>,
}

impl Call {
    /// Asks `locate` about each operand of `op`, in their order.
    pub fn new(op: Library, mut locate: impl FnMut(&Operand) -> Location) -> Call {
        let located = |operand: Operand| {
            let location = locate(&operand);
            let is_strided = matches!(location, Location::Heads(_));
            assert_eq!(is_strided, operand.form.head_order().is_some(), "{operand:?}");
            (operand, location)
        };
        Call { operands: op.operands().into_iter().map(located).collect(), op }
    }

    /// A call whose operands are all dense, at the places listed for their roles.
    pub fn dense(op: Library, places: &[(Role, Place)]) -> Call {
        Call::new(op, |operand| {
            let listed = places.iter().find(|(role, _)| *role == operand.role);
            Location::Dense(listed.expect("each operand has a place").1)
        })
    }

    /// Each operand with its location.
    pub fn operands(&self) -> &[(Operand, Location)] {
        &self.operands
    }

    /// The address of each operand, in their order.
    pub fn places(&self) -> impl Iterator<Item = Place> {
        self.operands.iter().map(|(_, location)| location.place())
    }

    /// Where the operand of this role lies, if the op has one.
    pub fn location(&self, role: Role) -> Option<Location> {
        self.operands.iter().find(|(operand, _)| operand.role == role).map(|found| found.1)
    }

    /// The address of an operand that the op may lack.
    pub fn optional(&self, role: Role) -> Option<Place> {
        self.location(role).map(Location::place)
    }

    /// The address of an operand that the op has.
    #[track_caller]
    pub fn place(&self, role: Role) -> Place {
        self.optional(role).unwrap_or_else(|| panic!("{} has no {role:?}", self.op))
    }

    /// The address and strides of an operand that is made of heads.
    #[track_caller]
    pub fn heads(&self, role: Role) -> Heads {
        match self.location(role) {
            Some(Location::Heads(heads)) => heads,
            _ => panic!("{} has no heads as {role:?}", self.op),
        }
    }

    pub(crate) fn places_mut(&mut self) -> impl Iterator<Item = &mut Place> {
        self.operands.iter_mut().map(|(_, location)| match location {
            Location::Dense(place) | Location::Heads(Heads { place, .. }) => place,
        })
    }
}

/// The product of `sizes`, which may be past a 32-bit machine's `usize`.
pub(crate) fn product(sizes: &[usize]) -> u64 {
    sizes.iter().map(|&size| size as u64).product()
}
