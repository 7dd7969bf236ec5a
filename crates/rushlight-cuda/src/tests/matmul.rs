//! Matrix products.

use rushlight_ir::DType::{BF16, F16, F32};
use rushlight_ir::Error;
use rushlight_ir::plan::{Matmul, Matrix};

use super::*;
use crate::matmul::fallback;

/// What a product adds to its sum.
#[derive(Clone, Copy, Debug)]
enum Extra {
    Nothing,
    Bias,
    BiasAndAddend,
    Accumulation,
}

/// How matrices lie: `skip` elements into their buffers, with pitches that are multiples of `unit`.
#[derive(Clone, Copy)]
struct Storage {
    transposed: [bool; 2],
    unit: usize,
    skip: usize,
}

const ALIGNED: Storage = Storage { transposed: [false, true], unit: 8, skip: 0 };
const TRANSPOSITIONS: [[bool; 2]; 4] = [[false, false], [false, true], [true, false], [true, true]];

fn product(
    sizes: [usize; 4],
    dtypes: [DType; 2],
    storage: Storage,
    extra: Extra,
) -> (Case, Matmul) {
    let ([batch, m, n, k], [input_dtype, output_dtype]) = (sizes, dtypes);
    let (mut case, Storage { transposed, unit, skip }) = (Case::default(), storage);
    let mut matrix = |batch: usize, [rows, columns]: [usize; 2], transposed, dtype: DType| {
        let (outer, inner) = if transposed { (columns, rows) } else { (rows, columns) };
        let pitch = inner.next_multiple_of(unit);
        let values = noise(case.variables.len() as u64, skip + batch * outer * pitch, dtype);
        let place = Place { offset: skip * dtype.size(), ..case.variable(&values, dtype) };
        Matrix { place, transposed, pitch, batch_stride: if batch > 1 { outer * pitch } else { 0 } }
    };
    let a = matrix(batch, [m, k], transposed[0], input_dtype);
    // Half of the cases share b across the batch.
    let b = matrix(if transposed[1] { 1 } else { batch }, [k, n], transposed[1], input_dtype);
    let output = matrix(batch, [m, n], false, output_dtype);
    let bias = matrix(1, [1, n], false, output_dtype).place;
    let (bias, addend) = match extra {
        Extra::Nothing => (None, None),
        Extra::Bias => (Some(bias), None),
        Extra::BiasAndAddend => (Some(bias), Some(matrix(batch, [m, n], false, output_dtype))),
        Extra::Accumulation => (None, Some(output)),
    };
    let matmul = Matmul {
        batch,
        m,
        n,
        k,
        input_dtype,
        output_dtype,
        a,
        b,
        bias,
        addend,
        output,
        fp8: None,
        scales: None,
    };
    case.actions.push(Action::Matmul(matmul.clone()));
    (case, matmul)
}

/// Checks the outer rows of the outer products, and that nothing between rows is written.
fn check(matmul: &Matmul, case: &Case, outcome: &Outcome) {
    let before = Outcome(case.variables.clone());
    let from = |of: &Outcome, place: Place, dtype: DType| {
        of.values(place).split_off(place.offset / dtype.size())
    };
    let Matmul { batch, m, n, k, input_dtype, output_dtype, a, b, output, .. } = *matmul;
    let [a_values, b_values] = [a, b].map(|input| from(&before, input.place, input_dtype));
    let bias = matmul.bias.map(|place| from(&before, place, output_dtype));
    let addend = matmul.addend.map(|addend| from(&before, addend.place, output_dtype));
    let [old, new] = [&before, outcome].map(|of| from(of, output.place, output_dtype));
    let outer = |size: usize| (0..size).filter(move |&index| index < 2 || index + 2 >= size);
    let (mut actual, mut expected) = (Vec::new(), Vec::new());
    for (entry, row) in outer(batch).flat_map(|entry| outer(m).map(move |row| (entry, row))) {
        let start = output.position([entry, row, 0]);
        actual.extend(&new[start..start + output.pitch]);
        expected.extend((0..n).map(|column| {
            let term = |inner| {
                a_values[a.position([entry, row, inner])]
                    * b_values[b.position([entry, inner, column])]
            };
            (0..k).map(term).sum::<f64>()
                + bias.as_ref().map_or(0.0, |bias| bias[column])
                + addend.as_ref().map_or(0.0, |addend| addend[start + column])
        }));
        expected.extend(&old[start + n..start + output.pitch]);
    }
    assert_close(&format!("{matmul:?}"), &actual, &expected, tolerance(output_dtype));
}

fn run(device: &Device, (case, matmul): (Case, Matmul)) {
    check(&matmul, &case, &case.run(device));
}

pub(super) fn plain_kernel(dtype: DType) -> crate::kernels::Source {
    let (_, matmul) = product([2, 3, 5, 7], [dtype; 2], ALIGNED, Extra::BiasAndAddend);
    fallback(&matmul, &Error::Unsupported("a test".into()), Source::caller())
}

/// The f32 tolerance is far below the error of TF32.
#[test]
fn every_type_layout_and_epilogue_is_right() {
    let Some(device) = gpu() else { return };
    let shapes = [
        ([1, 64, 72, 96], 8, 0),
        ([3, 17, 9, 33], 1, 1),
        ([1, 1, 40, 300], 8, 0),
        ([2, 5, 1, 1], 1, 0),
    ];
    for dtypes in [[F32, F32], [BF16, BF16], [BF16, F32], [F16, F16], [F16, F32]] {
        for extra in [Extra::Nothing, Extra::Bias, Extra::BiasAndAddend, Extra::Accumulation] {
            for (sizes, unit, skip) in shapes {
                for transposed in TRANSPOSITIONS {
                    run(&device, product(sizes, dtypes, Storage { transposed, unit, skip }, extra));
                }
            }
        }
    }
}

#[test]
fn large_odd_sizes_in_padded_rows_are_right() {
    let Some(device) = gpu() else { return };
    let forms = [
        (BF16, Extra::Nothing),
        (BF16, Extra::BiasAndAddend),
        (F32, Extra::Accumulation),
        (F32, Extra::Bias),
    ];
    for (transposed, (dtype, extra)) in TRANSPOSITIONS.into_iter().zip(forms) {
        let storage = Storage { transposed, ..ALIGNED };
        run(&device, product([1, 1025, 1027, 1031], [BF16, dtype], storage, extra));
    }
}

#[test]
fn a_batch_may_be_larger_than_a_grid() {
    let Some(device) = gpu() else { return };
    let storage = Storage { transposed: [false; 2], unit: 1, skip: 0 };
    run(&device, product([70000, 2, 2, 2], [F32; 2], storage, Extra::Nothing));
}

#[test]
fn the_plain_kernel_is_right() {
    let Some(device) = gpu() else { return };
    for (transposed, dtype) in TRANSPOSITIONS.into_iter().zip([F32, BF16, F16, BF16]) {
        let storage = Storage { transposed, unit: 4, skip: 1 };
        let (case, matmul) = product([3, 17, 35, 33], [dtype; 2], storage, Extra::BiasAndAddend);
        let source = fallback(&matmul, &Error::Unsupported("a test".into()), Source::caller());
        let launch = crate::launch::Launch::Kernels(device.shared.modules.load(&[source]).unwrap());
        let program = CudaProgram::new(
            case.plan(&device),
            vec![launch],
            device.shared,
            device.transfers.clone(),
        );
        check(&matmul, &case, &case.run_program(&device, program.unwrap()));
    }
}
