//! Cross-entropy that a GPU runs inside the matmul that makes its logits.

use rushlight::DType::{BF16, F32};
use rushlight::prelude::*;
use rushlight::testing::{dry_run, dry_run_with_nvrtc, last_plan};
use rushlight::{IGNORED_LABEL, RandomState};

use crate::support::{Tolerance, Values, cuda_devices};

/// A loss, made of the losses at the labels and of the states.
type Total = fn(&Tensor, &Tensor) -> Tensor;

/// No size fills a whole tile. All sums of the logits are exact, so each device rounds them alike.
#[derive(Clone, Copy)]
struct Head {
    rows: usize,
    width: usize,
    classes: usize,
    /// Whether the weight has a column for each class, and not a row.
    is_turned: bool,
    /// What the states of every hundredth row are multiplied by.
    steepness: f32,
    total: Total,
    recomputes: bool,
}

const WIDE: Head = Head {
    rows: 300,
    width: 72,
    classes: 22_601,
    is_turned: false,
    steepness: 1.0,
    total: |losses, _| losses.mean(),
    recomputes: false,
};

/// What a step of a [`Head`] gives.
struct Outcome {
    losses: Tensor,
    /// Of the states and of the weight, with a row for each state and each class.
    gradients: [Tensor; 2],
    plan: String,
}

impl Head {
    fn inputs(&self, device: &Device) -> (Tensor, Tensor, Tensor) {
        let Head { rows, width, classes, steepness, .. } = *self;
        device.set_random_state(RandomState::new(1, 0, 0));
        let draw = |shape: [usize; 2]| Tensor::randint(-3..4, shape, device).to(F32);
        let factors = (0..rows).map(|row| if row % 100 == 1 { steepness } else { 1.0 });
        let states = draw([rows, width]) * Tensor::from_vec(factors.collect(), [rows, 1], device);
        let weight = draw(if self.is_turned { [width, classes] } else { [classes, width] }) / 16.0;
        let label = |row: usize| match row {
            0 => classes as i64 - 1,
            _ if row % 7 == 3 => IGNORED_LABEL,
            _ => ((row - 1) * 7919 % classes) as i64,
        };
        (states, weight, Tensor::from_vec((0..rows).map(label).collect(), [rows], device))
    }

    fn run(&self, device: &Device) -> Outcome {
        let (states, weight, labels) = self.inputs(device);
        let [states, weight] = [states, weight].map(|it| Parameter::new(&it).unwrap());
        device.synchronize().unwrap();
        let step = || {
            let x = states.tensor().to(BF16);
            let forward = || {
                let w = weight.tensor();
                let logits = if self.is_turned { x.matmul(&w) } else { x.linear(&w, None) };
                logits.cross_entropy_per_label(&labels)
            };
            let losses =
                autocast(BF16, || if self.recomputes { recompute(forward) } else { forward() });
            let gradients = autocast(BF16, || (self.total)(&losses, &x)).backward();
            (losses, [&states, &weight].map(|it| gradients.get(it).unwrap().clone()))
        };
        let (losses, [dx, dw]) = device.step(step).unwrap();
        let plan = last_plan(device).text;
        Outcome {
            losses,
            gradients: [dx, if self.is_turned { dw.transpose(0, 1) } else { dw }],
            plan,
        }
    }

    /// Too large for the oracle, so the CPU is the reference.
    fn check(&self) {
        let again = Head { recomputes: true, ..*self };
        let planner = dry_run_with_nvrtc().unwrap_or_else(dry_run);
        assert_eq!([self, &again].map(|it| fused_in(&it.run(&planner).plan)), [1, 2]);
        for device in cuda_devices() {
            let (actual, expected) = (self.run(&device), self.run(&Device::cpu().unwrap()));
            assert!(fused_in(&actual.plan) == 1 || !device.info().name().contains("H100"));
            let [losses, expected_losses] = [&actual, &expected].map(|it| Values::read(&it.losses));
            assert_eq!(losses.difference(&expected_losses, Tolerance::Relative(2e-6)), None);
            for (actual, expected) in actual.gradients.iter().zip(&expected.gradients) {
                assert_rows_agree(actual, expected);
            }
            assert!(actual.bytes() == again.run(&device).bytes(), "recomputing changed a bit");
        }
    }
}

impl Outcome {
    fn bytes(&self) -> Vec<Vec<u8>> {
        [&self.losses].into_iter().chain(&self.gradients).map(|it| it.to_bytes().unwrap()).collect()
    }
}

fn fused_in(plan: &str) -> usize {
    plan.matches(", into loss").count()
}

/// Each row is held to its own size, since that of a class without a label is tiny.
fn assert_rows_agree(actual: &Tensor, expected: &Tensor) {
    let width = expected.size(1);
    let [actual, expected] = [actual, expected].map(|it| it.to_vec::<f32>().unwrap());
    for (row, (actual, expected)) in actual.chunks(width).zip(expected.chunks(width)).enumerate() {
        let allowed = expected.iter().fold(1e-20, |most: f32, it| most.max(it.abs())) / 64.0;
        let agree = actual.iter().zip(expected).all(|(a, e)| (a - e).abs() <= allowed);
        assert!(agree, "row {row} is {actual:?}, not {expected:?}");
    }
}

#[test]
fn a_gpu_takes_logits_straight_to_their_loss_and_its_gradient() {
    WIDE.check();
    Head { width: 648, ..WIDE }.check();
}

#[test]
fn the_weight_may_lie_either_way_and_the_rows_may_outnumber_the_classes() {
    Head { is_turned: true, classes: 22_600, ..WIDE }.check();
    // These states are too many to stay in the cache, and go in two unequal bands.
    Head { rows: 116_800, classes: 712, ..WIDE }.check();
}

#[test]
fn the_gradient_may_depend_on_all_losses_and_be_added_to_another() {
    Head { total: |losses, _| (losses * losses.mean()).mean(), ..WIDE }.check();
    let with_another_product: Total = |losses, x| {
        let other = x.linear(&Tensor::ones([16, 72], F32, x.device()), None);
        losses.sum() + other.to(F32).square().sum() / 1024.0
    };
    Head { total: with_another_product, ..WIDE }.check();
}

#[test]
fn rows_with_huge_losses_are_right_and_change_no_other_row() {
    for steepness in [16.0, 1024.0] {
        let steep = Head { steepness, ..WIDE };
        steep.check();
        for device in cuda_devices() {
            let [usual, steep] = [WIDE, steep].map(|head| head.run(&device));
            let largest = Values::read(&steep.losses).largest();
            assert!(largest > 4.0 * steepness, "{largest}");
            let between = |it: &Outcome| {
                [&it.losses, &it.gradients[0]].map(|it| it.narrow(0, 2, 99).to_bytes().unwrap())
            };
            assert!(between(&usual) == between(&steep));
        }
    }
}

#[test]
fn a_state_that_is_not_finite_spoils_only_its_own_loss() {
    for (device, steepness) in
        cuda_devices().flat_map(|it| [f32::NAN, f32::INFINITY].map(|bad| (it.clone(), bad)))
    {
        let losses = Head { steepness, ..WIDE }.run(&device).losses.to_vec::<f32>().unwrap();
        let spoiled = Vec::from_iter((0..WIDE.rows).filter(|&row| !losses[row].is_finite()));
        // The row 101 has no label.
        assert_eq!(spoiled, [1, 201]);
    }
}

#[test]
fn a_label_out_of_range_is_still_reported() {
    for device in cuda_devices() {
        let (states, weight, labels) = WIDE.inputs(&device);
        let logits = autocast(BF16, || states.linear(&weight, None));
        let loss = logits.cross_entropy(&(labels.abs() + 1));
        drop(logits);
        let message = loss.to_vec::<f32>().unwrap_err().to_string();
        assert!(message.contains("22601"), "{message}");
    }
}

#[test]
fn logits_that_are_changed_or_read_otherwise_stay_in_memory() {
    let device = dry_run();
    let (states, weight, labels) = WIDE.inputs(&device);
    device.synchronize().unwrap();
    let fused_with = |loss_of: &dyn Fn(Tensor) -> Tensor| {
        let _loss =
            device.step(|| loss_of(autocast(BF16, || states.linear(&weight, None)))).unwrap();
        fused_in(&last_plan(&device).text)
    };
    let losses = |logits: &Tensor| logits.cross_entropy_per_label(&labels);
    assert_eq!(fused_with(&|logits| losses(&logits) * 2.0), 1);
    assert_eq!(fused_with(&|logits| losses(&logits.tanh())), 0);
    assert_eq!(fused_with(&|logits| losses(&logits).unsqueeze(1) * logits), 0);
    assert_eq!(fused_with(&|logits| losses(&logits) + logits.to(F32).max_dim(1, false)), 0);
    assert_eq!(
        fused_with(&|logits| losses(&logits) + logits.narrow(1, 0, 1).squeeze(1).to(F32)),
        0
    );
    assert_eq!(
        fused_with(&|logits| losses(&logits) + logits.cross_entropy_per_label(&labels.abs())),
        0
    );
}
