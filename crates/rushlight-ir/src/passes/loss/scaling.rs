//! Applies the factors of an unscaled gradient's rows to the narrow side of a product that reads it.

use std::sync::Arc;

use smallvec::smallvec;

use super::temporary;
use crate::kernel::{Access, Instr, Kernel, Operand, Store, StoreKind};
use crate::layout::{Axes, Axis, Layout};
use crate::ops::BinaryOp;
use crate::plan::{Action, Matmul, Matrix, Place};
use crate::{Class, DType};

/// Lines of a multiple of this many elements keep a matmul's loads whole.
const LINE_UNIT: usize = 8;

/// A product of which one factor is the gradient.
pub(super) struct Reader {
    matmul: Matmul,
    side: Side,
}

/// What has a row or a column for each row of the gradient.
#[derive(Clone, Copy)]
enum Side {
    Result(Along),
    /// The columns of `a`.
    Left,
    /// The rows of `b`.
    Right,
}

#[derive(Clone, Copy, PartialEq)]
enum Along {
    Rows,
    Columns,
}

impl Reader {
    /// `action`, if it multiplies the whole `gradient` of this `shape` by something else.
    pub fn of(action: &Action, gradient: Matrix, shape: [usize; 2]) -> Option<Reader> {
        let Action::Matmul(matmul @ Matmul { batch: 1, bias: None, .. }) = action else {
            return None;
        };
        let Matmul { m, n, k, a, b, .. } = *matmul;
        let is_left = a.place.region == gradient.place.region;
        let (matrix, lines, side) = match (is_left, a.transposed, b.transposed) {
            (true, false, _) => (a, [m, k], Side::Result(Along::Rows)),
            (true, true, _) => (a, [k, m], Side::Right),
            (false, _, false) => (b, [k, n], Side::Left),
            (false, _, true) => (b, [n, k], Side::Result(Along::Columns)),
        };
        let is_gradient =
            (matrix.place, matrix.pitch, lines) == (gradient.place, gradient.pitch, shape);
        is_gradient.then(|| Reader { matmul: matmul.clone(), side })
    }

    /// The product and its kernel, in their order.
    pub fn scaled_by(&self, factors: Place, temporaries: &mut Vec<usize>) -> [Action; 2] {
        let mut matmul = self.matmul.clone();
        let Matmul { m, n, k, input_dtype, output_dtype, output, addend, .. } = matmul;
        let (other, shape, along) = match self.side {
            Side::Left => (&mut matmul.a, [m, k], Along::Columns),
            Side::Right => (&mut matmul.b, [k, n], Along::Rows),
            Side::Result(along) => {
                // In f32, so that the result is still rounded only once.
                let scaling = Scaling { shape: [m, n], along, factors };
                let unscaled = scaling.room_like(output, DType::F32, temporaries);
                (matmul.output, matmul.output_dtype, matmul.addend) = (unscaled, DType::F32, None);
                let kernel = scaling.kernel((unscaled, DType::F32), addend, (output, output_dtype));
                return [Action::Matmul(matmul), kernel];
            }
        };
        let scaling = Scaling { shape, along, factors };
        let scaled = scaling.room_like(*other, input_dtype, temporaries);
        let kernel = scaling.kernel((*other, input_dtype), None, (scaled, input_dtype));
        *other = scaled;
        [kernel, Action::Matmul(matmul)]
    }
}

/// Multiplies each row, or each column, of a matrix by its own factor.
struct Scaling {
    shape: [usize; 2],
    along: Along,
    factors: Place,
}

impl Scaling {
    /// How many lines `matrix` has in memory, and their length.
    fn lines_of(&self, matrix: Matrix) -> [usize; 2] {
        let [rows, columns] = self.shape;
        if matrix.transposed { [columns, rows] } else { [rows, columns] }
    }

    fn room_like(&self, matrix: Matrix, dtype: DType, temporaries: &mut Vec<usize>) -> Matrix {
        let [count, length] = self.lines_of(matrix);
        let pitch = length.next_multiple_of(LINE_UNIT);
        let place = temporary(temporaries, count * pitch * dtype.size());
        Matrix { place, pitch, batch_stride: count * pitch, ..matrix }
    }

    /// `to = from * factors + addend`. All three are transposed alike, and the last two share a type.
    fn kernel(&self, from: (Matrix, DType), addend: Option<Matrix>, to: (Matrix, DType)) -> Action {
        let [count, length] = self.lines_of(from.0);
        let operand = |place: Place, dtype: DType, [outer, inner]: [usize; 2]| {
            let axes = smallvec![
                Axis { size: count, stride: outer },
                Axis { size: length, stride: inner }
            ];
            let cols = Layout { offset: 0, axes }.coalesced().axes;
            (Operand::at(place, dtype, Access { rows: Axes::new(), cols }), place)
        };
        let whole =
            |(matrix, dtype): (Matrix, DType)| operand(matrix.place, dtype, [matrix.pitch, 1]);
        let is_by_line = (self.along == Along::Rows) != from.0.transposed;
        let factors = operand(self.factors, DType::F32, if is_by_line { [1, 0] } else { [0, 1] });

        let mut operands = vec![whole(from), factors];
        let mut body = vec![Instr::Load(0), Instr::Load(1), Instr::Binary(BinaryOp::Mul, 0, 1)];
        if let Some(addend) = addend {
            operands.push(whole((addend, to.1)));
            body.extend([Instr::Load(2), Instr::Binary(BinaryOp::Add, 2, 3)]);
        }
        let store =
            Store { kind: StoreKind::Element, operand: operands.len(), value: body.len() - 1 };
        let (operands, places) = operands.into_iter().chain([whole(to)]).unzip();
        let body = body.into_iter().map(|instr| (Class::F32, instr)).collect();
        let (cols, stores) = (count * length, vec![store]);
        let kernel = Kernel { rows: 1, cols, rows_per_block: None, operands, body, stores };
        Action::Kernel { kernel: Arc::new(kernel), places }
    }
}
