//! The form that the middle passes work on: flat values that read each other through layouts.
//!
//! Views and shapes are gone. A value is `len` elements, and each of its reads says which element
//! of an earlier value goes with each of them. A *map* is a value that is computed element by
//! element. A value's *home* is where it must end up, such as in an output or in a variable.

use smallvec::SmallVec;

use crate::graph::Source;
use crate::layout::Layout;
use crate::library::Library;
use crate::ops::{BinaryOp, ReduceOp, UnaryOp};
use crate::plan::Fp8;
use crate::{DType, Literal};

pub(super) type ValueId = usize;

/// Values come after those that they read, and none is empty but the ops that have parts.
#[derive(Default)]
pub(super) struct Flow {
    pub values: Vec<Value>,
}

#[derive(Clone, Debug)]
pub(super) struct Value {
    pub work: Work,
    pub reads: SmallVec<[Read; 2]>,
    pub len: usize,
    pub dtype: DType,
    pub home: Home,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Read {
    pub value: ValueId,
    /// Coalesced, so that equal functions compare equal.
    pub layout: Layout,
}

#[derive(Clone, Debug)]
pub(super) enum Work {
    Input(usize),
    Scalar(usize),
    Map(Map),
    /// Reduces each run of `cols` elements of its read.
    RowReduce {
        op: ReduceOp,
        cols: usize,
    },
    /// The f32 sum of each column of its read, for each block of rows.
    ColumnSum {
        cols: usize,
        rows_per_block: usize,
    },
    /// Reads the factors, then the bias and the addend if it has them.
    Matmul(Product),
    /// Reads its arguments. If it updates the first, that is a variable or lives [`Home::Within`]
    /// it. Its parts, if it has any, follow it.
    Library(Box<Library>),
    Part,
    /// Does nothing: all that it reads lives [`Home::Within`] it.
    Concat,
}

/// Element-wise work.
#[derive(Clone, Debug)]
pub(super) enum Map {
    Const(Literal),
    /// The position that a layout gives.
    Index(Layout),
    Unary(UnaryOp),
    Binary(BinaryOp),
    Select,
    /// Also a plain copy.
    Cast,
    /// `(key, index)`.
    Random,
    CheckIndex(usize),
    /// `(source, index)`: the source's element `index * stride` further on. Indices are below `limit`.
    Gather {
        stride: usize,
        limit: usize,
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Product {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub has_bias: bool,
    pub has_addend: bool,
    /// See [`crate::plan::Matmul::fp8`].
    pub fp8: Option<[Fp8; 2]>,
}

/// Where a value must end up.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Home {
    /// In the arena, or nowhere if it is fused away.
    Free,
    Output(usize),
    /// In place of this input.
    Variable(usize),
    /// In the arena, and copied to this input once nothing needs the old value.
    CopiedToVariable(usize),
    /// At these positions of its one reader.
    Within(Layout),
}

impl Read {
    /// All of a value, in order.
    pub fn whole(value: ValueId, len: usize) -> Read {
        Read { value, layout: Layout::dense(&[len]).coalesced() }
    }
}

impl Product {
    /// The shapes of the two factors and of the result.
    pub fn shapes(&self) -> [[usize; 3]; 3] {
        let Product { batch, m, n, k, .. } = *self;
        [[batch, m, k], [batch, k, n], [batch, m, n]]
    }
}

impl Value {
    pub fn is_leaf(&self) -> bool {
        matches!(self.work, Work::Input(_) | Work::Scalar(_))
    }

    pub fn is_collective(&self) -> bool {
        matches!(&self.work, Work::Library(op) if matches!(**op, Library::Collective(_)))
    }

    pub fn runs_in_kernel(&self) -> bool {
        matches!(self.work, Work::Map(_) | Work::RowReduce { .. } | Work::ColumnSum { .. })
    }

    /// Whether the read at `position` can take its elements from the kernel that computes them.
    pub fn can_fuse(&self, position: usize) -> bool {
        self.runs_in_kernel()
            && !matches!((&self.work, position), (Work::Map(Map::Gather { .. }), 0))
    }

    /// The number of elements that a kernel goes over to compute this.
    pub fn span(&self) -> usize {
        match self.work {
            Work::RowReduce { .. } | Work::ColumnSum { .. } => self.reads[0].layout.len(),
            _ => self.len,
        }
    }

    pub fn parts(&self) -> usize {
        match &self.work {
            Work::Library(op) if self.len == 0 => op.results().count(),
            _ => 0,
        }
    }

    /// This map as seen through `view`, if strides can express that.
    pub fn viewed(&self, view: &Layout) -> Option<Value> {
        let work = match &self.work {
            Work::Map(Map::Index(layout)) => Work::Map(Map::Index(layout.after(view)?)),
            Work::Map(map) => Work::Map(map.clone()),
            _ => return None,
        };
        let compose =
            |read: &Read| Some(Read { value: read.value, layout: read.layout.after(view)? });
        let reads = self.reads.iter().map(compose).collect::<Option<_>>()?;
        Some(Value { work, reads, len: view.len(), home: Home::Free, ..*self })
    }
}

impl Flow {
    pub fn push(&mut self, value: Value) -> ValueId {
        self.values.push(value);
        self.values.len() - 1
    }

    /// Whether `read` goes over all of its value in order.
    pub fn is_whole(&self, read: &Read) -> bool {
        read.layout.is_contiguous() && read.layout.len() == self.values[read.value].len
    }

    /// For each value, the reads of it: the reader and the position among the reader's reads.
    pub fn readers(&self) -> Vec<Vec<(ValueId, usize)>> {
        let mut readers = vec![Vec::new(); self.values.len()];
        for (id, value) in self.values.iter().enumerate() {
            for (position, read) in value.reads.iter().enumerate() {
                readers[read.value].push((id, position));
            }
        }
        readers
    }

    /// For each value, how many reads and homes it has.
    pub fn uses(&self) -> Vec<usize> {
        let mut uses: Vec<_> =
            self.values.iter().map(|v| usize::from(v.home != Home::Free)).collect();
        self.values.iter().flat_map(|value| &value.reads).for_each(|read| uses[read.value] += 1);
        uses
    }

    /// Without the values that no output or variable depends on.
    pub fn pruned(self) -> Flow {
        let is_root = |value: &Value| !matches!(value.home, Home::Free | Home::Within(_));
        let mut live: Vec<bool> = self.values.iter().map(is_root).collect();
        for (id, value) in self.values.iter().enumerate().rev() {
            if live[id] {
                live[id..=id + value.parts()].fill(true);
                value.reads.iter().for_each(|read| live[read.value] = true);
            }
        }
        let mut renamed = vec![ValueId::MAX; live.len()];
        let mut flow = Flow::default();
        for (id, mut value) in self.values.into_iter().enumerate().filter(|(id, _)| live[*id]) {
            value.reads.iter_mut().for_each(|read| read.value = renamed[read.value]);
            renamed[id] = flow.push(value);
        }
        flow
    }
}
