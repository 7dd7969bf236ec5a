//! Strided layouts: where the elements of a view lie in the value that it looks at.

use smallvec::{SmallVec, smallvec};

/// The sizes of a tensor's dimensions.
pub type Shape = SmallVec<[usize; 4]>;

/// One dimension of a layout, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Axis {
    pub size: usize,
    pub stride: usize,
}

/// Dimensions, outermost first.
pub type Axes = SmallVec<[Axis; 4]>;

/// Splits `index` over `axes` in row-major order and adds up the strides.
pub fn position(axes: &[Axis], mut index: usize) -> usize {
    let mut position = 0;
    for axis in axes.iter().rev() {
        position += index % axis.size * axis.stride;
        index /= axis.size;
    }
    position
}

/// The shape that `a` and `b` broadcast to, if there is one.
pub fn broadcast_shapes(a: &[usize], b: &[usize]) -> Option<Shape> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Shape::from_slice(long);
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *size == 1 {
            *size = other;
        } else if other != 1 && other != *size {
            return None;
        }
    }
    Some(shape)
}

/// A function from a view's row-major index to a position in the underlying value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub offset: usize,
    pub axes: Axes,
}

impl Layout {
    pub fn dense(shape: &[usize]) -> Layout {
        let mut axes: Axes = shape.iter().map(|&size| Axis { size, stride: 0 }).collect();
        let mut stride = 1;
        for axis in axes.iter_mut().rev() {
            axis.stride = stride;
            stride *= axis.size;
        }
        Layout { offset: 0, axes }
    }

    pub fn shape(&self) -> Shape {
        self.axes.iter().map(|axis| axis.size).collect()
    }

    pub fn len(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    /// How many different positions the view reaches.
    pub fn distinct(&self) -> usize {
        self.axes.iter().filter(|axis| axis.stride != 0).map(|axis| axis.size).product()
    }

    /// Whether the view reaches consecutive positions in order.
    pub fn is_contiguous(&self) -> bool {
        matches!(self.coalesced().axes[..], [] | [Axis { stride: 1, .. }])
    }

    /// The same function with the fewest axes.
    pub fn coalesced(&self) -> Layout {
        let mut axes = Axes::new();
        for &axis in self.axes.iter().filter(|axis| axis.size != 1) {
            match axes.last_mut() {
                Some(outer) if outer.stride == axis.stride * axis.size => {
                    *outer = Axis { size: outer.size * axis.size, stride: axis.stride };
                }
                _ => axes.push(axis),
            }
        }
        Layout { offset: self.offset, axes }
    }

    pub fn permuted(&self, order: &[usize]) -> Layout {
        Layout { offset: self.offset, axes: order.iter().map(|&from| self.axes[from]).collect() }
    }

    pub fn sliced(&self, axis: usize, start: usize, size: usize) -> Layout {
        let mut layout = self.clone();
        layout.offset += start * layout.axes[axis].stride;
        layout.axes[axis].size = size;
        layout
    }

    pub fn broadcast(&self, shape: &[usize]) -> Layout {
        let mut axes: Axes = shape.iter().map(|&size| Axis { size, stride: 0 }).collect();
        for (axis, own) in axes.iter_mut().rev().zip(self.axes.iter().rev()) {
            if own.size == axis.size {
                axis.stride = own.stride;
            }
        }
        Layout { offset: self.offset, axes }
    }

    /// The same function over `shape`, if strides can express it.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Layout> {
        let mut rest = self.coalesced().axes;
        let mut axes: Axes = smallvec![Axis { size: 1, stride: 0 }; shape.len()];
        for (axis, &size) in axes.iter_mut().zip(shape).rev().filter(|(_, size)| **size != 1) {
            let inner = rest.pop().filter(|inner| inner.size.is_multiple_of(size))?;
            *axis = Axis { size, stride: inner.stride };
            if inner.size > size {
                rest.push(Axis { size: inner.size / size, stride: inner.stride * size });
            }
        }
        Some(Layout { offset: self.offset, axes })
    }

    /// The axes that the row and the column run over, when the index is `row * cols + column`.
    pub fn split(&self, cols: usize) -> Option<(Axes, Axes)> {
        let mut rows = self.coalesced().axes;
        let mut inner = Axes::new();
        let mut missing = cols;
        while missing > 1 {
            let axis = rows.pop()?;
            if missing.is_multiple_of(axis.size) {
                inner.insert(0, axis);
                missing /= axis.size;
            } else if axis.size.is_multiple_of(missing) {
                inner.insert(0, Axis { size: missing, stride: axis.stride });
                rows.push(Axis { size: axis.size / missing, stride: axis.stride * missing });
                missing = 1;
            } else {
                return None;
            }
        }
        Some((rows, inner))
    }

    /// The function `index -> self(view(index))`, if strides can express it.
    ///
    /// The positions of `view` are written as digits over the axes of `self`. The result is
    /// strided when stepping along `view` never carries from one digit into the next.
    pub fn after(&self, view: &Layout) -> Option<Layout> {
        let own = self.coalesced();
        let units = Layout::dense(&own.shape()).axes;
        let mut highest: Shape = units.iter().map(|u| view.offset / u.stride % u.size).collect();
        let mut axes = Axes::new();
        for mut axis in view.coalesced().axes.into_iter().rev() {
            if axis.stride == 0 {
                axes.push(axis);
                continue;
            }
            while axis.size > 1 {
                let digit = units.iter().position(|unit| unit.stride <= axis.stride)?;
                let unit = units[digit];
                if !axis.stride.is_multiple_of(unit.stride) {
                    return None;
                }
                let step = axis.stride / unit.stride;
                let size = axis.size.min(unit.size.div_ceil(step));
                highest[digit] += (size - 1) * step;
                if size == 1 || !axis.size.is_multiple_of(size) || highest[digit] >= unit.size {
                    return None;
                }
                axes.push(Axis { size, stride: own.axes[digit].stride * step });
                axis = Axis { size: axis.size / size, stride: axis.stride * size };
            }
        }
        axes.reverse();
        let offset = own.offset + position(&own.axes, view.offset);
        Some(Layout { offset, axes }.coalesced())
    }
}
