//! What decoding is made of: rows that are put in place, attention to pages, and products of few rows.

use rushlight::DType::{BF16, F16, F32, I32, I64, U8};
use rushlight::prelude::*;
use rushlight::testing::{devices, last_plan};
use rushlight::{BlockScales, ErrorKind, FourBit};

use crate::support::*;

#[test]
fn rows_are_put_where_their_indices_say() {
    let devices = devices();
    for (width, dtype) in [(3, F32), (64, BF16), (5, F16), (1, I32), (7, U8), (2, I64)] {
        check(&devices, &format!("{dtype} rows of {width}"), |inputs| {
            let [base, rows] = [9, 4].map(|count| {
                if dtype.is_float() {
                    inputs.float(&[count, width], dtype)
                } else {
                    inputs.integer(&[count, width], dtype, 0..200)
                }
            });
            let put = base.put_rows(&integers(&[8, -1, 0, 3], [4], &inputs.device), &rows);
            if dtype.is_float() { put.square() } else { put }
        });
    }
}

#[test]
fn a_variable_takes_rows_in_place_unless_its_old_value_is_needed() {
    for device in devices() {
        let cache = Variable::new(&floats(&[1.0, 2.0, 3.0], [3, 1], &device)).unwrap();
        let put = |index: i32, value: f32| {
            let index = Tensor::from_vec(vec![index], [1], &device);
            cache.tensor().put_rows(&index, &floats(&[value], [1, 1], &device))
        };
        let sums = device.step(|| {
            let new = put(1, 20.0);
            let before = cache.tensor().sum();
            cache.assign(&new);
            [before, cache.tensor().sum()]
        });
        let plan = last_plan(&device);
        assert_eq!((plan.puts, plan.copies, plan.state_copies), (1, 0, 0), "{}", plan.text);
        assert_eq!(sums.unwrap().map(|sum| sum.item::<f32>().unwrap()), [6.0, 24.0]);

        assert_exact(&put(0, 10.0), &[10.0, 20.0, 3.0]);
        let change = device.step(|| {
            let old = cache.tensor();
            cache.assign(&put(2, 30.0));
            cache.tensor() - old
        });
        assert_exact(&change.unwrap(), &[0.0, 0.0, 27.0]);
        cache
            .assign(&cache.tensor().put_rows(&integers(&[2, 1, 0], [3], &device), &cache.tensor()));
        assert_exact(&cache.tensor(), &[30.0, 20.0, 1.0]);
    }
}

/// Shuffled pages for rows of these lengths. Unused entries are out of range, as is the rest of the cache.
fn scatter_pages(lengths: &[i64], page: usize, device: &Device) -> (Tensor, Vec<f32>) {
    let width = (*lengths.iter().max().unwrap() as usize).div_ceil(page) + 1;
    let order = Rng::new(3, 0).permutation(lengths.len() * width);
    let (mut table, mut poison) = (vec![-7; order.len()], vec![f32::NAN; order.len() * page]);
    for (row, &length) in lengths.iter().enumerate() {
        for position in 0..length as usize {
            let entry = row * width + position / page;
            // Every other row has neighbouring pages, which a kernel may take in one go.
            table[entry] = if row % 2 == 0 { order[entry] } else { entry } as i64;
            poison[table[entry] as usize * page + position % page] = 0.0;
        }
    }
    (integers(&table, [lengths.len(), width], device), poison)
}

#[test]
fn paged_attention_reads_only_what_each_row_sees() {
    let devices = devices();
    let all: [(&[i64], [usize; 4], DType); 7] = [
        (&[5, 0, 9, 1], [4, 2, 6, 4], F32),
        (&[700], [8, 2, 64, 16], BF16),
        (&[3, 300, 17], [7, 1, 128, 16], BF16),
        (&[40, 33], [2, 2, 80, 16], F16),
        (&[19; 70], [16, 8, 16, 8], BF16),
        (&[70], [12, 1, 512, 16], F16),
        (&[2, 130], [3, 1, 32, 5], F32),
    ];
    for (number, (lengths, [heads, kv_heads, size, page], dtype)) in all.into_iter().enumerate() {
        check(&devices, &format!("{dtype} {heads}/{kv_heads} heads of {size}"), |inputs| {
            let device = inputs.device.clone();
            let (pages, poison) = scatter_pages(lengths, page, &device);
            let poison = floats(&poison, [pages.numel(), page, 1, 1, 1], &device).to(dtype);
            let cache = inputs.float(&[pages.numel(), page, 2, kv_heads, size], dtype) + poison;
            let queries = inputs.float(&[lengths.len(), heads, size], dtype);
            let options = match number % 3 {
                0 => AttentionOptions::new().sinks(&inputs.float(&[heads], F32)).soft_cap(2.0),
                1 => AttentionOptions::new(),
                _ => AttentionOptions::new().window(37).scale(0.05),
            };
            let lengths = integers(lengths, [lengths.len()], &device);
            no_grad(|| queries.paged_attention(&cache, &pages, &lengths, &options))
        });
    }
}

#[test]
fn paged_attention_is_the_last_row_of_causal_attention() {
    on_every_device(|device| {
        let [q, k, v] = [4, 2, 2].map(|heads| Tensor::randn([1, heads, 12, 8], device));
        let options =
            AttentionOptions::new().window(7).soft_cap(3.0).sinks(&Tensor::randn([4], device));
        let whole = q.attention(&k, &v, &options.clone().causal(true));
        let by_token = Tensor::cat(&[k, v], 0).permute([2, 0, 1, 3]).reshape([3, 4, 2, 2, 8]);
        let cache = by_token.index_select(0, &integers(&[2, 0, 1], [3], device));
        let (pages, length) = (integers(&[1, 2, 0], [1, 3], device), integers(&[11], [1], device));
        let last = q.narrow(2, 10, 1).squeeze(2).paged_attention(&cache, &pages, &length, &options);
        assert_close(&last, &whole.narrow(2, 10, 1).to_vec().unwrap());
    });
}

#[test]
fn a_row_a_page_or_a_length_out_of_range_fails_the_next_read() {
    on_every_device(|device| {
        let ones = |shape: &[usize]| Tensor::ones(shape, F32, device);
        let attend = |page, length| {
            let (pages, length) =
                (integers(&[page], [1, 1], device), integers(&[length], [1], device));
            let options = AttentionOptions::new();
            ones(&[1, 1, 4]).paged_attention(&ones(&[2, 4, 2, 1, 4]), &pages, &length, &options)
        };
        let put = |index| ones(&[2, 1]).put_rows(&integers(&[index], [1], device), &ones(&[1, 1]));
        let cases: [&dyn Fn() -> Tensor; 6] = [
            &|| attend(2, 1),
            &|| attend(-1, 1),
            &|| attend(0, 5),
            &|| attend(0, -1),
            &|| put(2),
            &|| put(1 << 32),
        ];
        for case in cases {
            assert_eq!(case().to_vec::<f32>().unwrap_err().kind(), ErrorKind::IndexOutOfRange);
        }
        assert_close(&attend(1, 4), &[1.0; 4]);
    });
}

#[test]
fn few_rows_times_weights_that_share_them() {
    let devices = devices();
    for (rows, inputs, dtype) in
        [(1, 2048, BF16), (3, 16, F16), (16, 328, BF16), (9, 4400, F16), (4, 70, F32)]
    {
        check(&devices, &format!("{dtype} {rows}x{inputs}"), |given| {
            let x = given.float(&[rows, inputs], dtype);
            let parts = [(16, false), (37, true), (130, false)].map(|(outputs, has_bias)| {
                let weight = given.float(&[outputs, inputs], dtype) * 0.1;
                let bias = has_bias.then(|| given.float(&[outputs], dtype));
                no_grad(|| x.linear(&weight, bias.as_ref()))
            });
            let [down, up] = [[8, inputs], [130, 8]].map(|shape| given.float(&shape, dtype) * 0.1);
            let adapted = no_grad(|| &parts[2] + x.linear(&down, None).linear(&up, None));
            Tensor::cat(&[parts[0].clone(), parts[1].clone(), adapted], 1)
        });
    }
}

#[test]
fn few_rows_times_four_bits_see_the_very_values_that_are_decoded() {
    let cpu = Device::cpu().unwrap();
    let all = [
        (1, [40, 2048], BF16, BF16),
        (5, [131, 192], F32, F32),
        (32, [70, 576], BF16, F16),
        (16, [9, 64], F32, BF16),
    ];
    for (rows, shape @ [outputs, inputs], stored, dtype) in all {
        let mut values = FourBit::round(&Tensor::randn(shape, &cpu).to(stored)).unwrap();
        if rows == 16 {
            values.scales = BlockScales::Plain((0..outputs).map(|row| 0.3 + row as f32).collect());
        }
        let layer = |device: &Device| {
            let weight = Parameter::packed_zeros(&shape, dtype, device).unwrap();
            weight.pack(&values).unwrap();
            Linear::from_parameters(weight, None).unwrap()
        };
        for device in &devices() {
            let columns = (Tensor::arange(rows, device) * 37 + 33).remainder(inputs as i64);
            let (layer, x) = (layer(device), columns.one_hot(inputs).to(dtype));
            let picked = device.step(|| no_grad(|| layer.forward(&x))).unwrap();
            let text = last_plan(device).text;
            assert!(text.contains("packed product"), "{text}");
            let decoded = layer.weight().tensor().t().index_select(0, &columns);
            assert_exact(&picked.to(F32), &decoded.to(F32).to_vec().unwrap());
        }
        check(&devices(), &format!("{dtype} {rows} rows by {shape:?}"), |given| {
            let x = given.float(&[rows, inputs], dtype);
            no_grad(|| layer(&given.device).forward(&x))
        });
    }
}

#[test]
fn keyed_draws_follow_from_their_key_alone() {
    let mut found = Vec::new();
    on_every_device(|device| {
        let draws = |keys: &[i64]| {
            integers(keys, [keys.len()], device).rand_from_keys(50).to_vec::<f32>().unwrap()
        };
        let (together, alone) =
            (draws(&[i64::MIN + 5, 0x1234_5678_9abc_def0]), draws(&[0x1234_5678_9abc_def0]));
        assert!(together[50..] == alone && together[..50] != alone);
        found.push(together);
    });
    assert!(found.iter().all(|draws| *draws == found[0]));
}
