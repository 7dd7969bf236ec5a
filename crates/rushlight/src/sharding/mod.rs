//! Variables of which each rank holds a share, and the collectives that steps record for them.

mod line;

use std::cell::RefCell;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rushlight_ir::library::{Collective, Pattern};

pub(crate) use self::line::{Carrier, Line, Meeting};
use crate::engine::node::{Kind, Recipe};
use crate::{DType, Device, Result, Tensor};
use rushlight_ir::graph::Op;

/// What divides the length of a share, so that each starts aligned in the whole.
const ALIGNMENT: usize = 8;

thread_local! {
    static AMBIENT: RefCell<Option<Sharding>> = const { RefCell::new(None) };
}

/// One rank's part in dividing variables among ranks, from
/// [`Communicator::sharding`](crate::comm::Communicator::sharding). See [`sharded`].
#[derive(Clone)]
pub struct Sharding(Arc<Group>);

struct Group {
    rank: usize,
    ranks: usize,
    line: Arc<Line>,
    /// Counts the variables that were made with it.
    variables: AtomicU64,
}

/// Runs `make`, and with a `sharding` has each rank hold only a share of the parameters that it makes:
/// FSDP, or ZeRO stage 3. Vectors and [LoRA](crate::nn::Lora)'s factors stay whole.
///
/// Such a parameter keeps its shape, and is used as any other. A step gathers it shortly before it
/// is needed, and a backward pass leaves each rank its share of the gradient's sum over all ranks.
/// An optimizer's state is divided alike. All ranks must therefore make the same parameters in the same
/// order, and run the same steps on them, reads included.
///
/// ```
/// use rushlight::comm::{self, Communicator, DataParallel, Options};
/// use rushlight::{prelude::*, sharded};
///
/// # let (device, transport) = (Device::cpu()?, comm::threads(1).remove(0));
/// let comm = Communicator::new(transport, &device, Options::new())?;
/// let model = sharded(Some(comm.sharding()), || Linear::new(4, 2, &device))?;
/// let (mut parallel, mut optimizer) = (DataParallel::new(&comm, &model)?, AdamW::new(&model)?);
///
/// let rows = Tensor::randn([8, 4], &device); // this rank's share
/// let (gradients, _) = parallel.gradients(8, || model.forward(&rows).square().sum().backward())?;
/// parallel.update(&mut optimizer, gradients)?;
/// assert!(model.weight().sharding().is_some());
/// comm.close()?;
/// # Ok::<(), rushlight::Error>(())
/// ```
pub fn sharded<T>(sharding: Option<&Sharding>, make: impl FnOnce() -> T) -> T {
    struct Restore(Option<Sharding>);
    impl Drop for Restore {
        fn drop(&mut self) {
            AMBIENT.set(self.0.take());
        }
    }
    let _restore = Restore(AMBIENT.replace(sharding.cloned()));
    make()
}

impl Sharding {
    /// That of a rank whose peers do not exist, for a [stand-in](Device::stand_in). Its steps have the
    /// plans that they would have among real ranks, and cannot run.
    ///
    /// # Panics
    /// If `rank` is not below `ranks`.
    #[track_caller]
    pub fn planned(rank: usize, ranks: usize) -> Sharding {
        Sharding::new(rank, ranks, Line::new(None))
    }

    #[track_caller]
    pub(crate) fn new(rank: usize, ranks: usize, line: Arc<Line>) -> Sharding {
        assert!(rank < ranks, "there is no rank {rank} among {ranks}");
        Sharding(Arc::new(Group { rank, ranks, line, variables: 0.into() }))
    }

    /// That of the innermost [`sharded`], if it is for `device`.
    pub(crate) fn ambient(device: &Device) -> Option<Sharding> {
        let serves = |it: &Sharding| it.carrier().is_none_or(|it| it.device() == device);
        AMBIENT.with_borrow(Clone::clone).filter(serves)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.0.ranks
    }

    /// Each rank's `own` numbers, of which all give equally many, in the order of the ranks.
    #[doc(hidden)]
    pub fn exchange(&self, own: &[i64], device: &Device) -> Result<Vec<Vec<i64>>> {
        if own.is_empty() {
            return Ok(vec![Vec::new(); self.ranks()]);
        }
        let own = Tensor::from_vec(own.to_vec(), [own.len()], device);
        let all = self.gather(&own, &[self.ranks() * own.numel()], None).to_vec::<i64>()?;
        Ok(all.chunks(own.numel()).map(<[i64]>::to_vec).collect())
    }

    pub(crate) fn carrier(&self) -> Option<&dyn Carrier> {
        self.0.line.carrier()
    }

    pub(crate) fn number_variable(&self) -> u64 {
        self.0.variables.fetch_add(1, Ordering::Relaxed)
    }

    /// The length of every rank's share of so many elements. The last shares end in padding.
    pub(crate) fn share_length(&self, numel: usize) -> usize {
        numel.div_ceil(self.ranks()).next_multiple_of(ALIGNMENT)
    }

    /// Those of so many elements that this rank holds.
    pub(crate) fn range(&self, numel: usize) -> Range<usize> {
        let start_of = |rank: usize| numel.min(rank * self.share_length(numel));
        start_of(self.rank())..start_of(self.rank() + 1)
    }

    /// This rank's flat share of `whole`. If that was gathered, no rank need gather it for this.
    #[track_caller]
    pub(crate) fn share_of(&self, whole: &Tensor) -> Tensor {
        let (whole, dtype) = (whole.behind_aliases(), whole.dtype());
        let (range, length) = (self.range(whole.numel()), self.share_length(whole.numel()));
        if let Some(bytes) = whole.host_bytes() {
            let mut own = bytes[range.start * dtype.size()..range.end * dtype.size()].to_vec();
            own.resize(length * dtype.size(), 0);
            return Tensor::from_bytes(own, [length], dtype, whole.device());
        }
        let recipe = whole.0.state().pending_recipe().cloned();
        match recipe {
            Some(Recipe { kind: Kind::Op(Op::Cast), args }) => self.share_of(&args[0]).to(dtype),
            Some(Recipe { kind: Kind::Collective(meeting), args })
                if meeting.op.pattern == Pattern::AllGather
                    && Arc::ptr_eq(&meeting.line, &self.0.line) =>
            {
                args[0].to(dtype)
            }
            _ => padded(&flat(&whole).fixed_slice(0, range.start, range.len()), length),
        }
    }

    /// The whole, of this `shape`, that `share` is this rank's share of. A variable gives its number.
    #[track_caller]
    pub(crate) fn gather(&self, share: &Tensor, shape: &[usize], variable: Option<u64>) -> Tensor {
        self.meeting(Pattern::AllGather, share.numel(), share.dtype(), variable)
            .record(share, shape)
    }

    /// This rank's share of the sum of each rank's `own`.
    #[track_caller]
    pub(crate) fn scatter_sum(&self, own: &Tensor, variable: u64) -> Tensor {
        let length = self.share_length(own.numel());
        let input = padded(&flat(own), length * self.ranks());
        self.meeting(Pattern::ReduceScatter, length, DType::F32, Some(variable))
            .record(&input, &[length])
    }

    /// The sum of each rank's `own`, in f32.
    #[track_caller]
    pub(crate) fn sum(&self, own: &Tensor) -> Tensor {
        self.meeting(Pattern::AllReduce, own.numel(), DType::F32, None).record(own, own.shape())
    }

    fn meeting(
        &self,
        pattern: Pattern,
        count: usize,
        dtype: DType,
        variable: Option<u64>,
    ) -> Meeting {
        let op = Collective { pattern, ranks: self.ranks(), count, dtype: dtype.ir() };
        Meeting { op, line: self.0.line.clone(), variable }
    }
}

#[track_caller]
fn flat(tensor: &Tensor) -> Tensor {
    tensor.reshape([tensor.numel()])
}

#[track_caller]
fn padded(flat: &Tensor, length: usize) -> Tensor {
    match length - flat.numel() {
        0 => flat.clone(),
        missing => Tensor::cat(&[flat, &Tensor::zeros([missing], flat.dtype(), flat.device())], 0),
    }
}

impl PartialEq for Sharding {
    fn eq(&self, other: &Sharding) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Sharding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sharding(rank {} of {})", self.rank(), self.ranks())
    }
}
