//! Steps that the compiler rearranges to save time or memory must keep their results.

use rushlight::DType::{BF16, F32, I64};
use rushlight::prelude::*;
use rushlight::testing::{PlanReport, cramped, devices, last_plan};

use crate::support::{Inputs, Tolerance, check};

/// The plans of a case with its gradients.
struct Plans {
    /// With room for everything, so that no product is cut into chunks.
    roomy: PlanReport,
    cramped: PlanReport,
}

/// Checks `case` and its gradients on all devices.
#[track_caller]
fn checked_plans(label: &str, case: impl Fn(&mut Inputs) -> Tensor) -> Plans {
    let mut all = devices();
    all.retain(|device| !["cpu", "cramped"].contains(&device.info().id()));
    let planners = [Device::cpu().unwrap(), cramped()];
    all.extend(planners.clone());
    check(&all, label, |inputs| {
        inputs.without_second_derivative();
        case(inputs)
    });
    let [roomy, cramped] = planners.each_ref().map(last_plan);
    Plans { roomy, cramped }
}

#[test]
fn sibling_projections_become_one_product_in_each_role() {
    for dtype in [F32, BF16] {
        let Plans { cramped: plan, .. } =
            checked_plans(&format!("a gated layer in {dtype}"), |inputs| {
                inputs.tolerate(Tolerance::OfLargest(if dtype == F32 { 1e-5 } else { 1.0 / 64.0 }));
                let x = inputs.float(&[2, 24, 5], dtype).tanh();
                let [a, b, c] = [(); 3].map(|()| x.linear(&inputs.float(&[8, 5], dtype), None));
                a.silu() * b + c.square()
            });
        assert!(plan.matmuls <= 5, "{}", plan.text);
    }
}

/// Three layers on one input, each with an adapter of rank 8.
fn adapted_layers(inputs: &mut Inputs, rows: usize, dtype: DType, has_bias: bool) -> Tensor {
    inputs.tolerate(Tolerance::OfLargest(if dtype == F32 { 1e-5 } else { 1.0 / 32.0 }));
    let x = inputs.float(&[2, rows / 2, 128], dtype).tanh();
    let [a, b, c] = [32, 16, 16].map(|width| {
        let [weight, down, up] = [[width, 128], [8, 128], [width, 8]]
            .map(|shape| inputs.float_in(&shape, dtype, -0.2..0.2));
        let bias = has_bias.then(|| inputs.float(&[width], dtype));
        x.linear(&weight, bias.as_ref()) + x.linear(&(down * 1.5), None).linear(&up, None)
    });
    Tensor::cat(&[a.sin(), b.silu() * c], 2)
}

#[test]
fn adapters_merge_and_are_added_inside_their_layers_products() {
    for (dtype, has_bias) in [(F32, false), (BF16, true)] {
        // With few rows the large weights are not worth joining.
        for (rows, products) in [(50, 3), (130, 1)] {
            let label = format!("{rows} rows in {dtype}");
            let plan =
                checked_plans(&label, |inputs| adapted_layers(inputs, rows, dtype, has_bias)).roomy;
            let of_input =
                plan.text.lines().filter(|line| line.contains(&format!(" {rows}x128 * 128x")));
            let (adapters, layers): (Vec<_>, Vec<_>) =
                of_input.partition(|line| line.contains("128x24"));
            assert_eq!((adapters.len(), layers.len()), (1, products), "{}", plan.text);
            assert!(layers.iter().all(|line| line.contains("+ addend")), "{}", plan.text);
        }
    }
}

#[test]
fn terms_that_are_siblings_themselves_keep_what_they_were_added_to() {
    checked_plans("sums of three products", |inputs| {
        inputs.tolerate(Tolerance::OfLargest(1e-5));
        let [x, shared, other, thin] = [32, 8, 8, 2].map(|width| inputs.float(&[64, width], F32));
        let mut times = |left: &Tensor| left.matmul(&inputs.float(&[left.size(1), 8], F32));
        let [a, b, c] = [(); 3].map(|()| times(&x));
        let [a, b] = [a, b].map(|base| base + times(&shared) + times(&thin));
        a * b * (c + times(&other))
    });
}

#[test]
fn biased_projections_become_one_product_too() {
    let device = Device::cpu().unwrap();
    let layers = [(); 3].map(|()| Linear::new(16, 8, &device).unwrap());
    let x = device.step(|| Tensor::randn([64, 16], &device)).unwrap();
    let forward = || layers.each_ref().map(|layer| layer.forward(&x));
    let together = device.step(|| forward().into_iter().reduce(|a, b| a * b)).unwrap().unwrap();
    assert_eq!(last_plan(&device).matmuls, 1);
    let apart = forward().map(|y| device.step(|| y).unwrap()).into_iter().reduce(|a, b| a * b);
    assert!((together - apart.unwrap()).abs().max().item::<f32>().unwrap() < 1e-5);
}

#[test]
fn rotated_heads_and_their_gradients_stay_packed() {
    let Plans { roomy: plan, .. } = checked_plans("an attention block", |inputs| {
        inputs.tolerate(Tolerance::OfLargest(1.0 / 32.0));
        let x = inputs.float(&[2, 33, 8], BF16).rms_norm(None, 1e-5);
        let angles = Tensor::arange(33 * 4, x.device()).to(F32).reshape([33, 1, 4]);
        let [q, k, v] = [2, 1, 1].map(|heads| {
            let weight = inputs.float_in(&[heads * 8, 8], BF16, -0.3..0.3);
            x.linear(&weight, None).reshape([2, 33, heads, 8])
        });
        let [q, k] = [q, k].map(|heads| heads.rope(&angles.cos(), &angles.sin()).transpose(1, 2));
        q.attention(&k, &v.transpose(1, 2), &AttentionOptions::new().causal(true))
    });
    // The two backward products merge only if the three gradients lie side by side.
    assert_eq!((plan.matmuls, plan.copies), (3, 0), "{}", plan.text);
}

#[test]
fn products_that_feed_each_other_are_not_merged() {
    let Plans { roomy: plan, .. } =
        checked_plans("one product's result in the other's factor", |inputs| {
            let (x, first) = (inputs.float(&[40, 8], F32), inputs.float(&[8, 8], F32));
            let term = x.tanh().matmul(&first);
            let other = term.sin().matmul(&inputs.float(&[8, 8], F32));
            x.cos().matmul(&inputs.float(&[8, 8], F32)) + other + x.exp().matmul(&first)
        });
    assert_eq!(plan.matmuls, 3 * 4, "{}", plan.text);
}

#[test]
fn siblings_are_not_merged_if_the_adapter_of_one_reads_the_other() {
    for feeds in [true, false] {
        let Plans { roomy: plan, .. } = checked_plans(&format!("feeding: {feeds}"), |inputs| {
            inputs.tolerate(Tolerance::OfLargest(1e-5));
            let [x, thin, other] = [32, 8, 8].map(|width| inputs.float(&[64, width], F32));
            let mut times =
                |left: &Tensor| left.matmul(&inputs.float_in(&[left.size(1), 8], F32, -0.2..0.2));
            let a = times(&x) + times(&thin);
            let b = times(&x) + times(&if feeds { &a * &other } else { other.sin() });
            a * b
        });
        assert_eq!(plan.matmuls == 3 * 4, feeds, "{}", plan.text);
    }
}

/// The cramped plan of a tied head under `loss`.
fn head_plan(dtype: DType, rows: usize, loss: fn(&mut Inputs, Tensor) -> Tensor) -> PlanReport {
    let plans = checked_plans(&format!("{rows} rows in {dtype}"), |inputs| {
        inputs.rounds_to(dtype);
        inputs.tolerate(Tolerance::OfLargest(if dtype == F32 { 1e-5 } else { 1.0 / 64.0 }));
        let (table, ids) = (inputs.float(&[67, 4], F32), inputs.integer(&[rows], I64, 0..67));
        let logits = autocast(dtype, || ids.embedding(&table).tanh().linear(&table, None));
        loss(inputs, logits)
    });
    plans.cramped
}

#[test]
fn a_huge_head_runs_in_chunks_of_rows() {
    for (dtype, rows) in [(F32, 50), (BF16, 64)] {
        let plan = head_plan(dtype, rows, |inputs, logits| {
            logits.cross_entropy_per_label(&inputs.integer(&[logits.size(0)], I64, 0..67))
        });
        assert_eq!(plan.matmuls, 3 * 4, "{}", plan.text);
    }
}

#[test]
fn another_loss_goes_by_chunks_only_if_its_kernels_keep_their_rows() {
    // In bf16 this loss has too many operands for one cramped kernel, and falls into flat ones.
    for (dtype, rows, chunks) in [(F32, 50, 4), (BF16, 64, 1)] {
        let plan = head_plan(dtype, rows, |_, logits| {
            logits.to(F32).softmax(-1).square().sum_dim(-1, false)
        });
        assert_eq!(plan.matmuls, 3 * chunks, "{}", plan.text);
    }
}

#[test]
fn a_part_of_a_product_that_the_backward_pass_gathers_from_keeps_its_layout() {
    checked_plans("a narrowed product as a table", |inputs| {
        let product = inputs.float(&[24, 5], F32).matmul(&inputs.float(&[5, 32], F32));
        let (part, ids) = (product.narrow(1, 8, 8), inputs.integer(&[24, 3], I64, 0..8));
        let scale = inputs.float(&[24, 3], F32);
        (part.gather(1, &ids) * scale).sum_dim(1, true) + product.narrow(1, 16, 1)
    });
}

#[test]
fn equal_kernels_share_a_launch_unless_one_feeds_the_other() {
    let Plans { cramped: plan, .. } =
        checked_plans("seven chains of two equal kernels", |inputs| {
            let chain = |_| inputs.float(&[6, 6], F32).softmax(1).t().softmax(1).t().softmax(1);
            Tensor::stack(&Vec::from_iter((0..7).map(chain)), 0)
        });
    assert!(plan.text.contains("3 of kernel 6x6"), "{}", plan.text);
}
