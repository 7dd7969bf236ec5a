//! Printing a tensor's values.

use std::fmt::{self, Display, Formatter};

use crate::{DType, Result, Tensor};

/// A larger tensor shows only the ends of its dimensions.
const MOST_IN_FULL: usize = 1000;
const AT_EACH_END: usize = 3;
const LINE_WIDTH: usize = 80;
const DIGITS: usize = 4;

/// Waits for the values and shows them in rows, then the type, shape and device. A precision such
/// as `{:.2}` sets the digits of floats. If the values cannot be read, it shows the error.
impl Display for Tensor {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let is_abridged = self.numel() > MOST_IN_FULL;
        let shown: Vec<Vec<Option<usize>>> =
            self.shape().iter().map(|&size| shown_of(size, is_abridged)).collect();
        match self.cells(&shown, f.precision()) {
            Ok(cells) if cells.is_empty() => f.write_str("[]")?,
            Ok(cells) => {
                let width = cells.iter().map(String::len).max().unwrap_or(0);
                write_block(f, &shown, 0, width, &mut cells.iter())?;
            }
            Err(error) => write!(f, "<{error}>")?,
        }
        write!(f, "{}{self:?}", if self.rank() > 1 { "\n" } else { " " })
    }
}

/// The positions to show of one dimension, with `None` for a gap.
fn shown_of(size: usize, is_abridged: bool) -> Vec<Option<usize>> {
    if size > MOST_IN_FULL || (is_abridged && size > 2 * AT_EACH_END) {
        let last = (size - AT_EACH_END..size).map(Some);
        return (0..AT_EACH_END).map(Some).chain([None]).chain(last).collect();
    }
    (0..size).map(Some).collect()
}

impl Tensor {
    /// The text of each element that is shown.
    fn cells(&self, shown: &[Vec<Option<usize>>], precision: Option<usize>) -> Result<Vec<String>> {
        let mut positions = vec![0];
        for (shown, size) in shown.iter().zip(self.shape()) {
            let within =
                |outer: usize| shown.iter().flatten().map(move |inner| outer * size + inner);
            positions = positions.into_iter().flat_map(within).collect();
        }
        let (bytes, size) = (self.to_bytes()?, self.dtype().size());
        let bytes =
            Vec::from_iter(positions.iter().flat_map(|at| &bytes[at * size..][..size]).copied());
        Ok(match self.dtype() {
            DType::Bool => bytes.iter().map(|&byte| (byte != 0).to_string()).collect(),
            dtype if dtype.is_float() => float_cells(&decoded(&bytes, dtype), precision),
            dtype => decoded::<i64>(&bytes, dtype).iter().map(i64::to_string).collect(),
        })
    }
}

fn decoded<T: crate::Element>(bytes: &[u8], dtype: DType) -> Vec<T> {
    T::decoder(dtype).expect("the widest type of a class reads all of it")(bytes)
}

/// All in one notation, so that columns line up.
fn float_cells(values: &[f32], precision: Option<usize>) -> Vec<String> {
    let sizes =
        values.iter().map(|value| value.abs()).filter(|size| size.is_finite() && *size > 0.0);
    let is_whole = sizes.clone().all(|size| size.fract() == 0.0);
    let largest = sizes.reduce(f32::max).unwrap_or(1.0);
    let is_extreme = !(1e-2..1e7).contains(&largest);
    let digits = precision.unwrap_or(if is_whole && !is_extreme { 1 } else { DIGITS });
    let cell = |value: &f32| {
        if is_extreme { format!("{value:.digits$e}") } else { format!("{value:.digits$}") }
    };
    values.iter().map(cell).collect()
}

/// Writes the dimensions from `depth` on, taking their elements from `cells`.
fn write_block(
    f: &mut Formatter<'_>,
    shown: &[Vec<Option<usize>>],
    depth: usize,
    width: usize,
    cells: &mut std::slice::Iter<'_, String>,
) -> fmt::Result {
    let Some(own) = shown.get(depth) else {
        return write!(f, "{:>width$}", cells.next().expect("each shown element has a cell"));
    };
    let inner_dims = shown.len() - depth - 1;
    let per_line =
        if inner_dims == 0 { (LINE_WIDTH.saturating_sub(depth) / (width + 2)).max(1) } else { 1 };
    f.write_str("[")?;
    for (number, position) in own.iter().enumerate() {
        match number {
            0 => {}
            _ if number % per_line != 0 => f.write_str(", ")?,
            _ => write!(f, ",{}{}", "\n".repeat(inner_dims.clamp(1, 2)), " ".repeat(depth + 1))?,
        }
        match position {
            Some(_) => write_block(f, shown, depth + 1, width, cells)?,
            None => f.write_str("...")?,
        }
    }
    f.write_str("]")
}
