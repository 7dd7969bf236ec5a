//! What a library op says about one of its operands, and where a plan puts it.

use crate::DType;
use crate::layout::{Axis, Layout, Shape};
use crate::place::Place;

/// What an operand is to its op. No op has two of one role.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Role {
    Queries,
    /// Of an attention, or of a sort.
    Keys,
    /// Of an attention, or the rows that are added or put.
    Values,
    Scale,
    DropoutKey,
    Mask,
    Ranges,
    Cap,
    Sinks,
    Cache,
    Pages,
    Lengths,
    Window,
    Output,
    LogSumExp,
    OutputGrad,
    QueriesGrad,
    KeysGrad,
    ValuesGrad,
    Input,
    Weight,
    Meanings,
    ScaleCodes,
    ScaleMeanings,
    FurtherInput,
    FurtherWeight,
    Ends,
    Starts,
    Decays,
    Strengths,
    DecaysGrad,
    StrengthsGrad,
    Indices,
    Target,
    /// An array of a user's kernel, numbered over its inputs and then its outputs.
    Array(usize),
}

/// What an op does with an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Use {
    Read,
    Written,
    /// An argument that becomes the op's one result, in place.
    Updated,
}

/// The layouts that an operand may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Row-major. Only the element size need divide the address.
    Dense,
    /// Row-major from the start of a buffer, a temporary or a scalar slot.
    Aligned,
    /// Any [`Heads`]. The shape is `[batch, heads, positions, head size]`, whatever the order.
    Heads(HeadOrder),
    /// [`Heads`] that are [`Form::Aligned`], with positions before heads.
    DenseHeads,
}

impl Form {
    pub(super) fn head_order(self) -> Option<HeadOrder> {
        match self {
            Form::Dense | Form::Aligned => None,
            Form::Heads(order) => Some(order),
            Form::DenseHeads => Some(HeadOrder::PositionsFirst),
        }
    }
}

/// The order of the two middle dimensions of an attention's operand, as its node has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum HeadOrder {
    HeadsFirst,
    PositionsFirst,
}

/// One thing that a library op reads or writes. It is never empty.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Operand {
    pub role: Role,
    pub shape: Shape,
    pub dtype: DType,
    pub form: Form,
    pub usage: Use,
}

impl Operand {
    pub(crate) fn read(role: Role, shape: &[usize], dtype: DType, form: Form) -> Operand {
        Operand { role, shape: shape.into(), dtype, form, usage: Use::Read }
    }

    pub(crate) fn written(self) -> Operand {
        Operand { usage: Use::Written, ..self }
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size of its elements together.
    pub fn bytes(&self) -> u64 {
        super::product(&self.shape) * self.dtype.size() as u64
    }

    /// Whether the op can take this operand in `layout`, as it can in any dense one.
    /// `head_alignment` is [`crate::backend::Limits::attention_alignment`].
    pub(crate) fn suits(&self, layout: &Layout, head_alignment: usize) -> bool {
        match self.form {
            Form::Dense => layout.is_contiguous(),
            Form::Aligned | Form::DenseHeads => layout.is_contiguous() && layout.offset == 0,
            Form::Heads(order) => {
                let alignment = head_alignment.div_ceil(self.dtype.size());
                self.head_strides(layout, order).is_some_and(|strides| {
                    strides.iter().chain([&layout.offset]).all(|it| it.is_multiple_of(alignment))
                })
            }
        }
    }

    /// Its location, given a layout that suits it.
    pub(crate) fn at(&self, place: Place, layout: &Layout) -> Location {
        let Some(order) = self.form.head_order() else { return Location::Dense(place) };
        let [batch_stride, head_stride, position_stride] =
            self.head_strides(layout, order).expect("the operand holds whole heads");
        Location::Heads(Heads { place, batch_stride, head_stride, position_stride })
    }

    /// The bytes from its first element to the end of its last.
    pub(crate) fn reach(&self, location: Location) -> usize {
        let Location::Heads(heads) = location else { return self.numel() * self.dtype.size() };
        let strides = [heads.batch_stride, heads.head_stride, heads.position_stride, 1];
        let steps = self.shape.iter().zip(strides).map(|(size, stride)| (size - 1) * stride);
        (steps.sum::<usize>() + 1) * self.dtype.size()
    }

    /// The batch, head and position strides of `layout`, if it holds whole vectors and repeats none.
    fn head_strides(&self, layout: &Layout, order: HeadOrder) -> Option<[usize; 3]> {
        let &[batch, heads, positions, size] = &self.shape[..] else { return None };
        let axes = match order {
            HeadOrder::HeadsFirst => layout.reshaped(&self.shape)?.axes,
            HeadOrder::PositionsFirst => {
                layout.reshaped(&[batch, positions, heads, size])?.permuted(&[0, 2, 1, 3]).axes
            }
        };
        // Libraries check even the strides that they never step along.
        let stride_or = |axis: Axis, unused| if axis.size == 1 { unused } else { axis.stride };
        let head = stride_or(axes[1], size);
        let position = stride_or(axes[2], head * heads);
        let entry = stride_or(axes[0], (head * heads).max(position * positions));
        let strides = [entry, head, position];
        (stride_or(axes[3], 1) == 1 && !strides.contains(&0)).then_some(strides)
    }
}

/// Where an operand lies.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Location {
    Dense(Place),
    Heads(Heads),
}

impl Location {
    /// The address of the first element.
    pub fn place(self) -> Place {
        match self {
            Location::Dense(place) | Location::Heads(Heads { place, .. }) => place,
        }
    }
}

/// Vectors of `head_size` consecutive elements, by batch entry, head and position.
///
/// Strides are in elements and never 0. In bytes, they and the address are multiples of
/// [`crate::backend::Limits::attention_alignment`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Heads {
    pub place: Place,
    pub batch_stride: usize,
    pub head_stride: usize,
    pub position_stride: usize,
}
