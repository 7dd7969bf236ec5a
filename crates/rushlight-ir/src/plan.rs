//! A compiled step: the actions to run in order, and where their data lies.

use std::ops::Range;
use std::sync::Arc;

use crate::DType;
use crate::graph::{Input, NodeId, Source};
use crate::kernel::Kernel;
use crate::library::{Call, Collective, Library, Role};
pub use crate::narrowing::{Fp8, Guess, Narrowing, Scaling};
pub use crate::place::{Place, Region};

/// The bytes from one scalar slot to the next: enough for any library's alignment rule.
pub const SCALAR_SLOT_BYTES: usize = 16;

/// What divides the address of every buffer, and the offset of every workspace.
pub const BUFFER_ALIGNMENT: usize = 256;

/// The byte that debug builds fill dead memory with: NaN in every float type.
pub const POISON: u8 = 0xff;

/// A compiled step. No step has a size of zero, but an input or output may.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// Running these one after another is always right. [`Plan::turns`] says which may overlap.
    pub steps: Vec<Step>,
    /// The buffers that a run is given. Only variables are ever written.
    pub inputs: Vec<Input>,
    /// The size of each buffer that a run fills.
    pub outputs: Vec<usize>,
    /// The size of each scratch buffer. Their contents are undefined when a run starts.
    pub arenas: Vec<usize>,
    /// The size of [`Region::Host`].
    pub host_bytes: usize,
    /// The size of [`Region::Guesses`].
    pub guess_bytes: usize,
    /// The number of scalar slots.
    pub scalars: usize,
    /// How many variables could not be written in place, and are copied to by the last steps.
    pub state_copies: usize,
    /// Why each library op that the target declined was expanded.
    pub fallbacks: Vec<String>,
    /// What to tell the user of each huge product that could not go by chunks.
    pub kept_whole: Vec<String>,
    /// For each step but the fills with [`POISON`], the nodes of the graph that it computes.
    pub origins: Vec<Vec<NodeId>>,
    /// What lies in the arenas.
    pub temporaries: Vec<Temporary>,
}

impl Plan {
    /// Its collectives, in order.
    pub fn collectives(&self) -> impl Iterator<Item = Collective> {
        self.steps.iter().filter_map(|step| Some(step.action.collective()?.0))
    }

    /// Whether some matmul allows 8-bit factors, and none has got them.
    pub fn leaves_fp8_unused(&self) -> bool {
        let matmuls = self.steps.iter().filter_map(|step| match &step.action {
            Action::Matmul(matmul) => Some(matmul),
            Action::FusedMatmul(fused) => Some(&fused.matmul),
            Action::FusedLoss(fused) => Some(&fused.matmul),
            _ => None,
        });
        matmuls.clone().any(|it| it.fp8.is_some()) && matmuls.clone().all(|it| it.scales.is_none())
    }
}

/// Scratch memory that is in use from one step to another, counted as in [`Plan::origins`].
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Temporary {
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

/// One launch.
#[derive(Clone, Debug)]
pub struct Step {
    /// What to do.
    pub action: Action,
    /// Scratch memory of the size that [`crate::Target::workspace_bytes`] asked for, unless that was 0.
    pub workspace: Option<Workspace>,
    /// The line that recorded the step's last node.
    pub source: Source,
}

impl Step {
    pub(crate) fn new(action: Action, source: Source) -> Step {
        Step { action, workspace: None, source }
    }

    /// Every address that the step touches.
    pub(crate) fn places_mut(&mut self) -> impl Iterator<Item = &mut Place> {
        let places = self.action.places_mut();
        places.into_iter().chain(self.workspace.as_mut().map(|workspace| &mut workspace.place))
    }
}

/// A step's scratch memory.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Workspace {
    pub place: Place,
    pub bytes: usize,
}

/// What a step does.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Action {
    /// A fused kernel, with the address of each operand.
    Kernel {
        kernel: Arc<Kernel>,
        places: Vec<Place>,
    },
    /// One kernel on each of several lists of operands, in any order or side by side. Each such
    /// use of the kernel is a *twin* of the others.
    Twins {
        kernel: Arc<Kernel>,
        places: Vec<Vec<Place>>,
    },
    Matmul(Matmul),
    /// Products of few rows, of which none depends on another, side by side in one launch.
    Abreast(Vec<Action>),
    FusedMatmul(Box<FusedMatmul>),
    FusedLoss(Box<FusedLoss>),
    Narrow(Narrowing),
    Library(Box<Call>),
    /// Copies between ranges that do not overlap.
    Copy {
        from: Place,
        to: Place,
        bytes: usize,
    },
    /// Sets every byte of a range.
    Fill {
        to: Place,
        bytes: usize,
        byte: u8,
    },
}

impl From<Call> for Action {
    fn from(call: Call) -> Action {
        Action::Library(Box::new(call))
    }
}

impl Action {
    fn places_mut(&mut self) -> Vec<&mut Place> {
        match self {
            Action::Kernel { places, .. } => places.iter_mut().collect(),
            Action::Twins { places, .. } => places.iter_mut().flatten().collect(),
            Action::Matmul(matmul) => matmul.places_mut().collect(),
            Action::Abreast(actions) => actions.iter_mut().flat_map(Action::places_mut).collect(),
            Action::FusedMatmul(fused) => {
                let operands = fused.epilogues.iter_mut().flat_map(|it| &mut it.places);
                fused.matmul.places_mut().chain(operands).collect()
            }
            Action::FusedLoss(fused) => {
                let FusedLoss { matmul, labels, losses, row_factors } = &mut **fused;
                matmul.places_mut().chain([labels, losses, row_factors]).collect()
            }
            Action::Narrow(Narrowing { from, scaling, copies, .. }) => {
                let scaling = scaling.iter_mut().flat_map(Scaling::places_mut);
                copies.iter_mut().flatten().chain([from]).chain(scaling).collect()
            }
            Action::Library(call) => call.places_mut().collect(),
            Action::Copy { from, to, .. } => vec![from, to],
            Action::Fill { to, .. } => vec![to],
        }
    }

    /// If it is a collective, that with the places of its input and its output.
    pub fn collective(&self) -> Option<(Collective, [Place; 2])> {
        let Action::Library(call) = self else { return None };
        let Library::Collective(op) = call.op else { return None };
        Some((op, [Role::Input, Role::Output].map(|role| call.place(role))))
    }

    /// Whether this only fills dead memory with [`POISON`].
    pub fn is_poison(&self) -> bool {
        matches!(self, Action::Fill { byte: POISON, .. })
    }
}

/// `output = a [m, k] * b [k, n] + bias + addend` for each of `batch` matrices, summed in f32.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Matmul {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The float type of `a` and `b`, or `u8` if they have [`Matmul::scales`].
    pub input_dtype: DType,
    /// The type of the rest: `input_dtype` or f32, and for 8-bit factors bf16 or f32.
    pub output_dtype: DType,
    pub a: Matrix,
    pub b: Matrix,
    /// `n` consecutive elements, added to every row.
    pub bias: Option<Place>,
    /// Never transposed. It is either exactly `output` or apart from it.
    pub addend: Option<Matrix>,
    /// Never transposed. The elements between its rows belong to others.
    pub output: Matrix,
    /// The formats that `a` and `b` may be rounded to.
    pub fp8: Option<[Fp8; 2]>,
    /// If they have been, the `f32` that each is to be multiplied by.
    pub scales: Option<[Place; 2]>,
}

impl Matmul {
    /// The formats of `a` and `b`, if they have been rounded to 8 bits.
    pub fn narrow_formats(&self) -> Option<[Fp8; 2]> {
        self.scales.and(self.fp8)
    }

    fn places_mut(&mut self) -> impl Iterator<Item = &mut Place> {
        let Matmul { a, b, bias, addend, output, scales, .. } = self;
        let added = bias.iter_mut().chain(addend.as_mut().map(|addend| &mut addend.place));
        [&mut a.place, &mut b.place]
            .into_iter()
            .chain(added)
            .chain([&mut output.place])
            .chain(scales.iter_mut().flatten())
    }
}

/// One matrix product without an addend, whose rounded result goes straight into kernels.
#[derive(Clone, Debug)]
pub struct FusedMatmul {
    /// Its output lies [`FusedMatmul::NOWHERE`].
    pub matmul: Matmul,
    /// They share out the result's columns, from left to right, and may run in any order.
    pub epilogues: Vec<Epilogue>,
}

/// A kernel behind a [`FusedMatmul`].
#[derive(Clone, Debug)]
pub struct Epilogue {
    /// Has the result's rows, and reduces none. It may store nothing, if no step needs its columns.
    pub kernel: Arc<Kernel>,
    /// The address of each of the kernel's operands. None that is stored overlaps the matmul's.
    pub places: Vec<Place>,
    /// The columns of the result that it takes.
    pub columns: Range<usize>,
    /// The operands that stand for those, and lie nowhere too.
    pub products: Vec<usize>,
    /// They take turns at the columns, so many at a time.
    pub run: usize,
}

impl FusedMatmul {
    /// The rows that each partial column sum covers.
    pub const BLOCK_ROWS: usize = 128;
    /// The place of what is never in memory.
    pub const NOWHERE: Place = Place { region: Region::Scalars, offset: 0 };
}

/// The cross-entropy of each row of a product without a bias or an addend, which is rounded first.
#[derive(Clone, Debug)]
pub struct FusedLoss {
    /// Its output is the *unscaled* gradient of the losses, or lies [`FusedMatmul::NOWHERE`].
    pub matmul: Matmul,
    /// An `i32` in `0..n` for each row.
    pub labels: Place,
    /// Gets an `f32` for each row.
    pub losses: Place,
    /// Gets the `f32` that each row of the output lacks. How the two share the gradient's magnitude
    /// is up to the device.
    pub row_factors: Place,
}

impl FusedLoss {
    /// Whether the output is written.
    pub fn keeps_gradient(&self) -> bool {
        self.matmul.output.place != FusedMatmul::NOWHERE
    }
}

/// A batch of matrices. Distances are in elements, and only the element size need divide the address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// The first element.
    pub place: Place,
    /// Whether columns, not rows, are consecutive in memory.
    pub transposed: bool,
    /// From one row (if transposed, column) to the next: at least the length of one.
    pub pitch: usize,
    /// From one matrix to the next. It is 0 where an input is shared by the batch.
    pub batch_stride: usize,
}
