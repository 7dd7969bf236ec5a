//! Inputs that frameworks have got wrong, with the results that PyTorch gives.

use rushlight::DType::{BF16, F16, F32, I64, U8};
use rushlight::prelude::*;
use rushlight::testing;

use crate::support::*;

#[test]
fn a_row_of_a_matrix_keeps_its_offset() {
    on_every_device(|device| {
        let row = floats(&[9., 8., 7., 4., 6., 5.], [2, 3], device).chunk(2, 0).remove(1);
        assert_integers(&row.argmax(1, false), &[1]);
        assert_exact(&row.sum(), &[15.]);
    });
}

#[test]
fn broadcast_operands_get_gradients_of_their_own_shape() {
    on_every_device(|device| {
        let (a, b) =
            (parameter(&[1., 2.], [2, 1], device), parameter(&[10., 20., 30.], [3], device));
        let [da, db] = gradients_of(&(a.tensor() * b.tensor() + b.tensor()), [&a, &b]);
        assert_eq!((da.shape(), db.shape()), (&[2, 1][..], &[3][..]));
        assert_close(&da, &[60., 60.]);
        assert_close(&db, &[5., 5., 5.]);
    });
}

#[test]
fn ties_share_a_gradient_unless_an_index_picks_one() {
    on_every_device(|device| {
        let x = parameter(&[7., 2., 7.], [3], device);
        assert_close(&gradients_of(&x.tensor().max(), [&x])[0], &[0.5, 0., 0.5]);
        let (greatest, index) = x.tensor().max_with_index(0, false);
        assert_integers(&index, &[0]);
        assert_close(&gradients_of(&greatest, [&x])[0], &[1., 0., 0.]);

        let (a, b) = (parameter(&[1., 4.], [2], device), parameter(&[1., 3.], [2], device));
        let [da, db] = gradients_of(&a.tensor().maximum(b.tensor()), [&a, &b]);
        assert_close(&da, &[0.5, 1.]);
        assert_close(&db, &[0.5, 0.]);
    });
}

#[test]
fn nan_wins_every_extreme() {
    on_every_device(|device| {
        let values = [2., f32::NAN, 8., f32::NAN];
        let x = floats(&values, [4], device);
        assert_close(&Tensor::stack(&[x.max(), x.min()], 0), &[f32::NAN; 2]);
        assert_integers(&Tensor::stack(&[x.argmax(0, false), x.argmin(0, false)], 0), &[1, 1]);
        assert_close(&x.relu(), &values);
    });
}

#[test]
fn a_query_that_sees_no_key_gives_zeros() {
    on_every_device(|device| {
        let [q, k, v] = [[1., 0., 0., 1.], [1., 0., 0., 1.], [1., 2., 3., 4.]]
            .map(|values| parameter(&values, [1, 1, 2, 2], device));
        let mask = Tensor::from_vec(vec![false, false, true, true], [2, 2], device);
        let output =
            q.tensor().attention(&k.tensor(), &v.tensor(), &AttentionOptions::new().mask(&mask));
        let [dq, dk, dv] = gradients_of(&output, [&q, &k, &v]);
        assert_close(&output, &[0., 0., 2.339523, 3.339523]);
        assert_close(&dq, &[0., 0., -0.625594, 0.625594]);
        assert_close(&dk, &[0., -0.625594, 0., 0.625594]);
        assert_close(&dv, &[0.330238, 0.330238, 0.669762, 0.669762]);
    });
}

#[test]
fn repeated_indices_add_their_gradients() {
    on_every_device(|device| {
        let x = parameter(&[5., 6., 7.], [3], device);
        let picked = x.tensor().gather(0, &integers(&[2, 0, 2, 2], [4], device));
        let [gradient] = gradients_of(&(picked * floats(&[1., 2., 3., 4.], [4], device)), [&x]);
        assert_exact(&gradient, &[2., 0., 8.]);

        for dtype in [F32, BF16] {
            let table = Parameter::new(&Tensor::zeros([3, 2], dtype, device)).unwrap();
            let rows = integers(&[1; 1000], [1000], device).embedding(&table.tensor());
            assert_exact(&gradients_of(&rows, [&table])[0], &[0., 0., 1000., 1000., 0., 0.]);
        }
    });
}

#[test]
fn empty_tensors_flow_through() {
    on_every_device(|device| {
        let x = parameter(&[1., 2., 3.], [3], device);
        let none =
            x.tensor().index_select(0, &integers(&[], [0], device)) * floats(&[2.], [1], device);
        assert_eq!(none.shape(), [0]);
        assert_exact(&none, &[]);
        assert_exact(&none.sum(), &[0.]);
        assert_close(&none.mean(), &[f32::NAN]);
        assert_exact(&gradients_of(&none, [&x])[0], &[0., 0., 0.]);

        let values = [1., 2., 3., 4., 5., 6.];
        assert_exact(
            &Tensor::cat(&[floats(&[], [3, 0], device), floats(&values, [3, 2], device)], 1),
            &values,
        );
        assert_exact(&floats(&[], [2, 0], device).matmul(&floats(&[], [0, 2], device)), &[0.; 4]);
    });
}

#[test]
fn narrow_floats_are_summed_in_f32() {
    on_every_device(|device| {
        let stored = |tensor: Tensor| device.step(|| tensor).unwrap();
        assert_exact(&stored(Tensor::ones([1024], BF16, device)).sum(), &[1024.]);
        assert_exact(&stored(Tensor::ones([1024, 2], BF16, device)).sum_dim(0, false), &[1024.; 2]);
        assert_all(&stored(Tensor::zeros([1024], BF16, device)).softmax(0), 1. / 1024., 0.);
        assert_exact(&stored(Tensor::ones([70_000], F16, device)).mean(), &[1.]);
    });
}

#[test]
fn saturating_functions_stay_finite() {
    on_every_device(|device| {
        let x = parameter(&[-100., 44., 50., 100.], [4], device);
        assert_close(&x.tensor().tanh(), &[-1., 1., 1., 1.]);
        assert_close(&gradients_of(&x.tensor().tanh(), [&x])[0], &[0.; 4]);
        assert_close(&x.tensor().sigmoid(), &[0., 1., 1., 1.]);
        assert_close(&gradients_of(&x.tensor().sigmoid(), [&x])[0], &[0.; 4]);
        let x = parameter(&[-20., 11., 20.], [3], device);
        assert_close(&x.tensor().gelu_tanh(), &[0., 11., 20.]);
        assert_close(&gradients_of(&x.tensor().gelu_tanh(), [&x])[0], &[0., 1., 1.]);
    });
}

#[test]
fn rows_beyond_two_and_four_billion_elements_are_reached() {
    let is_large_gpu = |device: &Device| {
        device.info().backend() == "cuda" && device.info().memory_bytes() > Some(30_000_000_000)
    };
    let Some(device) = testing::devices().into_iter().find(is_large_gpu) else {
        return println!("skipped: this needs a GPU with 30 GB");
    };
    for rows in [32_769, 65_537] {
        let logits = device.step(|| Tensor::zeros([rows, 65_536], BF16, &device)).unwrap();
        let labels = Tensor::arange(rows, &device).clamp(0, 65_535);
        let (shares, losses) =
            device.step(|| (logits.softmax(1), logits.cross_entropy_per_label(&labels))).unwrap();
        for row in [0, rows - 1] {
            assert_all(&shares.narrow(0, row, 1), 1. / 65_536., 0.);
        }
        assert_all(&losses, 11.090355, 1e-5);
        // Rows that differ show an address that wraps around to an earlier row.
        drop(shares);
        let numbered = device.step(|| &logits + labels.eq(65_535).to(BF16).unsqueeze(1)).unwrap();
        assert_all(&numbered.narrow(0, 0, 1), 0., 0.);
        assert_all(&numbered.narrow(0, rows - 1, 1), f32::from(rows > 65_535), 0.);
    }
}

#[test]
fn layer_norm_survives_a_large_mean() {
    on_every_device(|device| {
        let x = floats(&[30000., 30002., 30004., 30006.], [4], device);
        assert_close(&x.layer_norm(None, None, 1e-5), &[-1.34164, -0.447213, 0.447213, 1.34164]);
    });
}

#[test]
fn rms_norm_passes_gradients_to_its_input_and_weight() {
    on_every_device(|device| {
        let (x, weight) = (parameter(&[1., 2., 2.], [3], device), parameter(&[1.; 3], [3], device));
        let y = x.tensor().rms_norm(Some(&weight.tensor()), 1e-6);
        let [dx, dweight] = gradients_of(&y, [&x, &weight]);
        assert_close(&y, &[0.57735, 1.1547, 1.1547]);
        assert_close(&dweight, &[0.57735, 1.1547, 1.1547]);
        assert_close(&dx, &[0.2566, -0.06415, -0.06415]);
    });
}

#[test]
fn a_tied_weight_gets_the_sum_of_its_gradients() {
    on_every_device(|device| {
        let weight = parameter(&[1., 2., 3., 4.], [2, 2], device);
        let tied = weight.clone();
        let logits =
            integers(&[0], [1], device).embedding(&weight.tensor()).linear(&tied.tensor(), None);
        assert_close(&gradients_of(&logits, [&weight])[0], &[5., 8., 1., 2.]);
    });
}

#[test]
fn a_batch_of_ignored_labels_has_no_loss_and_no_gradient() {
    on_every_device(|device| {
        let logits = parameter(&[0.; 4], [2, 2], device);
        let loss =
            logits.tensor().cross_entropy(&integers(&[rushlight::IGNORED_LABEL; 2], [2], device));
        assert_exact(&gradients_of(&loss, [&logits])[0], &[0.; 4]);
        assert_close(&loss, &[f32::NAN]);
    });
}

#[test]
fn integers_keep_their_values() {
    on_every_device(|device| {
        assert_exact(
            &Tensor::from_vec(vec![1u32, 2, u32::MAX], [3], device).to(F32),
            &[1., 2., 4_294_967_296.],
        );
        assert_integers(&Tensor::full([1], 16_777_217.0, I64, device), &[16_777_217]);
        let bytes = Tensor::from_vec(vec![0u8, 100, 255], [3], device);
        assert_eq!(bytes.clamp(-1, 300).dtype(), U8);
        assert_integers(&bytes.clamp(-1, 300), &[0, 100, 255]);
        assert_integers(&bytes.sum(), &[355]);
    });
}

/// The output of bf16 attention of constant queries and keys, and the gradients of its sum.
fn attend_to(
    q: f64,
    k: f64,
    values: Tensor,
    queries: usize,
    options: AttentionOptions,
) -> [Tensor; 4] {
    let device = values.device();
    let q = Tensor::full([1, 1, queries, 64], q, BF16, device);
    let k = Tensor::full(values.shape(), k, BF16, device);
    let [q, k, v] = [q, k, values.to(BF16)].map(|value| Parameter::new(&value).unwrap());
    let step = || {
        let output = q.tensor().attention(&k.tensor(), &v.tensor(), &options);
        let [dq, dk, dv] = gradients_of(&output, [&q, &k, &v]);
        [output, dq, dk, dv]
    };
    device.step(step).unwrap()
}

#[test]
fn one_query_with_a_repeated_gradient() {
    on_every_device(|device| {
        let values = Tensor::arange(4, device).unsqueeze(1).expand([1, 1, 4, 64]);
        let results = attend_to(0., 1., values, 1, AttentionOptions::new());
        for (result, expected) in results.iter().zip([1.5, 0., 0., 0.25]) {
            assert_all(result, expected, 1e-5);
        }
    });
}

#[test]
fn very_negative_scores_give_finite_gradients() {
    on_every_device(|device| {
        let mask = Tensor::ones([64, 64], DType::Bool, device);
        for options in [AttentionOptions::new().mask(&mask), AttentionOptions::new()] {
            let results =
                attend_to(4., -4., Tensor::ones([1, 1, 64, 64], F32, device), 64, options);
            for (result, expected) in results.iter().zip([1., 0., 0., 1.]) {
                assert_all(result, expected, 1e-5);
            }
        }
    });
}

#[test]
fn more_batch_entries_or_heads_than_a_grid_dimension_holds() {
    for device in testing::devices() {
        for (shape, dtype) in
            [([65_536, 1, 2, 8], BF16), ([1, 65_536, 2, 8], BF16), ([65_536, 1, 2, 8], F32)]
        {
            let values = Tensor::arange(2, &device).unsqueeze(1).to(dtype).expand(shape);
            let (zeros, values) =
                device.step(|| (Tensor::zeros(shape, dtype, &device), values)).unwrap();
            assert_all(&zeros.attention(&zeros, &values, &AttentionOptions::new()), 0.5, 0.);
        }
    }
}
