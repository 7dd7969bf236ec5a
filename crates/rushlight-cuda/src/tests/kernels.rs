//! The generated kernels.

use rushlight_ir::DType::{BF16, Bool, F16, F32, I32, I64, U8, U32};
use rushlight_ir::library::{Call, IndexAdd, Library, Location, Role};

use super::sample_kernels as sample;
use super::*;
use crate::kernels::Gpu;
use crate::launch::generated;
use crate::nvrtc::Nvrtc;
use crate::offline::Offline;
use crate::threads::parallel_map;

#[test]
fn every_template_compiles_for_old_and_new_gpus() {
    let Some(nvrtc) = or_skip("nvrtc", Nvrtc::newest()) else { return };
    let mut sketches = vec![
        sample::scale(1001, F16),
        sample::scale(1 << 33, BF16),
        sample::softmax(70, 5, 5, F32),
        sample::softmax(70, 768, 768, BF16),
        sample::softmax(65537, 50257, 50304, BF16),
        sample::column_sums([1000, 768, 64], false, BF16),
        sample::column_sums([1000, 768, 64], true, F32),
        sample::look_up(100, 7),
        sample::uniform(100),
    ];
    sketches.extend([F32, BF16, F16, I64, I32, U32, U8, Bool].map(sample::every_operation));
    let mut actions: Vec<_> = sketches.into_iter().map(|sketch| sketch.at(&[])).collect();
    let add = Library::IndexAdd(IndexAdd { rows: 9, width: 8, count: 20 });
    actions.push(Call::new(add, |_| Location::Dense(start_of(Region::Scalars))).into());

    let oldest = if nvrtc.version.0 == 12 { (6, 0) } else { (7, 5) };
    let newest = if nvrtc.version >= (12, 8) { (12, 0) } else { (9, 0) };
    for (compute_capability, max_shared_bytes) in [(oldest, 48 << 10), (newest, 227 << 10)] {
        let gpu = Gpu { compute_capability, multiprocessors: 40, max_shared_bytes };
        let mut sources: Vec<_> =
            actions.iter().flat_map(|action| generated(action, &Offline(gpu)).unwrap()).collect();
        sources.extend([F32, BF16, F16].map(super::matmul::plain_kernel));
        sources.extend(crate::matmul::tuning_kernels());
        parallel_map(&sources, |source| match nvrtc.compile(&source.code, compute_capability) {
            Ok(cubin) => assert!(cubin.starts_with(b"\x7fELF"), "{}", source.name),
            Err(error) => panic!("{}: {error}", source.name),
        });
    }
}

#[test]
fn passes_of_all_sizes_share_their_kernels() {
    let code = |action: Action| generated(&action, &crate::OFFLINE_H100).unwrap().remove(0).code;
    let [short, long] = [1152, 4096].map(|rows| {
        [sample::softmax(rows, 4096, 4096, BF16), sample::scale(rows * 4096, BF16)]
            .map(|it| code(it.at(&[])))
    });
    assert!(short == long);
}

#[test]
fn a_compile_error_carries_the_compilers_log() {
    let Some(nvrtc) = or_skip("nvrtc", Nvrtc::newest()) else { return };
    let message = nvrtc.compile("unknown_type x;", (9, 0)).unwrap_err().to_string();
    assert!(message.contains("sm_90") && message.contains("unknown_type"), "{message}");
}

#[test]
fn rows_of_any_length_are_reduced_in_place() {
    let Some(device) = gpu() else { return };
    let shapes = [
        (70, 1, 1),
        (70, 5, 5),
        (33, 257, 257),
        (9, 768, 768),
        (3, 50257, 50304),
        (2, 70001, 70001),
        (2, 128_259, 128_264),
    ];
    for ((rows, cols, pitch), dtype) in
        shapes.into_iter().flat_map(|shape| [(shape, F32), (shape, BF16)])
    {
        let (mut case, mut expected) = (Case::default(), noise(1, rows * pitch, dtype));
        let (x, maxima) = (case.variable(&expected, dtype), case.result(rows, F32));
        case.actions.push(sample::softmax(rows, cols, pitch, dtype).at(&[x, x, maxima]));
        let outcome = case.run(&device);
        let (actual, maxima) = (outcome.values(x), outcome.values(maxima));
        for (row, (actual, expected)) in
            actual.chunks(pitch).zip(expected.chunks_mut(pitch)).enumerate()
        {
            let what = format!("row {row} of {rows}x{cols} {dtype}");
            assert_eq!(actual[cols..], expected[cols..], "the padding of {what}");
            let expected = &mut expected[..cols];
            assert_eq!(maxima[row], expected.iter().copied().fold(f64::MIN, f64::max), "{what}");
            let sum: f64 = expected.iter().map(|x| x.exp()).sum();
            expected.iter_mut().for_each(|x| *x = x.exp() / sum);
            assert_close(&what, &actual[..cols], expected, tolerance(dtype));
        }
    }
}

#[test]
fn the_last_row_past_four_billion_elements_is_reached() {
    let Some(device) = gpu() else { return };
    let (rows, cols) = (65537, 65536);
    let bytes = rows * cols * BF16.size();
    let huge = match device.allocate(bytes) {
        Ok(buffer) => [buffer],
        Err(error) => return eprintln!("skipped for lack of memory: {error}"),
    };
    let [x, maxima, last_row] =
        [Region::Arena(0), Region::Output(0), Region::Output(1)].map(start_of);
    let actions = [
        Action::Fill { to: x, bytes, byte: 0 },
        sample::softmax(rows, cols, cols, BF16).at(&[x, x, maxima]),
        sample::scale(rows * cols, BF16).at(&[x, start_of(Region::Scalars), x]),
        Action::Copy {
            from: Place { offset: bytes - 2 * cols, ..x },
            to: last_row,
            bytes: 2 * cols,
        },
    ];
    let (steps, sizes) = (actions.map(step).into(), [4 * rows, 2 * cols]);
    let plan =
        Plan { steps, outputs: sizes.into(), arenas: vec![bytes], scalars: 1, ..Plan::default() };
    let outputs = sizes.map(|bytes| device.allocate(bytes).unwrap());
    let scalars = [u128::from(4f32.to_bits()).to_le_bytes()];
    let bindings = Bindings {
        inputs: &[],
        outputs: &outputs,
        arenas: &huge,
        host: None,
        scalars: &scalars,
        peers: None,
    };
    device.program(plan).unwrap().run(&bindings).unwrap();
    let values = decode(&download(&device, &outputs[1], 2 * cols), BF16);
    assert_close("the last row", &values, &vec![4.0 / cols as f64; cols], 0.0);
}

#[test]
fn columns_are_summed_by_blocks_of_rows() {
    let Some(device) = gpu() else { return };
    for sizes @ [rows, cols, block] in [[100, 3, 7], [130, 768, 64], [9, 4095, 100]] {
        for (weighted, dtype) in [(false, BF16), (true, BF16), (true, F32)] {
            let (mut case, x) = (Case::default(), noise(2, rows * cols, dtype));
            let mut expected = vec![0.0; rows.div_ceil(block) * cols];
            for (row, values) in x.chunks(cols).enumerate() {
                let weight = if weighted { values.iter().sum() } else { 1.0 };
                let sums = &mut expected[row / block * cols..];
                sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
            }
            let places = [case.variable(&x, dtype), case.result(expected.len(), F32)];
            case.actions.push(sample::column_sums(sizes, weighted, dtype).at(&places));
            let what = format!("{sizes:?} {dtype}, weighted: {weighted}");
            assert_close(&what, &case.run(&device).values(places[1]), &expected, tolerance(F32));
        }
    }
}

#[test]
fn random_numbers_are_those_of_the_definition() {
    let Some(device) = gpu() else { return };
    let (mut case, key) = (Case::default(), 0x0012_3456_789a_bcde_u64);
    let places = [case.scalar(key as f64, I64), case.result(1001, F32)];
    case.actions.push(sample::uniform(1001).at(&places));
    let expected: Vec<f64> = (0..1001).map(|index| random::uniform(key, index).into()).collect();
    assert_eq!(case.run(&device).values(places[1]), expected);
}

#[test]
fn index_add_sums_repeated_rows() {
    let Some(device) = gpu() else { return };
    for (rows, width, count) in [(1, 1, 1), (3, 5, 2000), (70000, 4, 5000)] {
        let (mut expected, added) = (noise(3, rows * width, F32), noise(4, count * width, F32));
        // The power makes low rows far more common than high ones.
        let row = |x: &f64| (x.powi(4) * (rows - 1) as f64).round();
        let chosen: Vec<f64> = noise(5, count, F32).iter().map(row).collect();
        let mut case = Case::default();
        let (target, values) = (case.variable(&expected, F32), case.variable(&added, F32));
        let indices = case.variable(&chosen, I64);
        let add = Library::IndexAdd(IndexAdd { rows, width, count });
        let places = [(Role::Target, target), (Role::Indices, indices), (Role::Values, values)];
        case.actions.push(Call::dense(add, &places).into());
        for (index, value) in added.iter().enumerate() {
            expected[chosen[index / width] as usize * width + index % width] += value;
        }
        let what = format!("{count} rows into {rows}x{width}");
        assert_close(&what, &case.run(&device).values(target), &expected, tolerance(F32));
    }
}
