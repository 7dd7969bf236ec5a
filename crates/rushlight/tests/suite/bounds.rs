//! Memory and stack stay bounded by the job, however long a program runs.

use rushlight::DType::{BF16, F32};
use rushlight::prelude::*;
use rushlight::testing::{live_nodes, oracle};

use crate::support::*;

/// Asserts that a thousand passes leave as many nodes and bytes as ten do.
#[track_caller]
fn assert_steady(device: &Device, mut pass: impl FnMut()) {
    let mut after = |passes| {
        (0..passes).for_each(|_| pass());
        device.synchronize().unwrap();
        (live_nodes(device), device.stats().live_bytes())
    };
    assert_eq!(after(10), after(990));
}

#[test]
fn training_with_running_statistics_leaves_nothing_behind() {
    on_every_device(|device| {
        let weight = Parameter::new(&Tensor::randn([4, 4], device)).unwrap();
        let running_mean = Variable::new(&Tensor::zeros([4], F32, device)).unwrap();
        let train = || {
            let x = floats(&[0.5; 12], [3, 4], device);
            let hidden = autocast(BF16, || x.linear(&weight.tensor(), None)).to(F32);
            running_mean.assign(&running_mean.tensor().lerp(&hidden.mean_dim(0, false), 0.1));
            let loss = hidden.square().mean();
            weight.assign(&(weight.tensor() - loss.backward().get(&weight).unwrap() * 0.01));
            loss
        };
        assert_steady(device, || drop(device.step(train).unwrap()));
        assert_steady(device, || _ = train().item::<f32>().unwrap());

        // Summing losses without detaching them keeps every step's graph in PyTorch.
        let mut total = Tensor::zeros([], F32, device);
        assert_steady(device, || total = device.step(|| &total + train()).unwrap());
    });
}

#[test]
fn a_loop_that_never_reads_is_cut_into_pieces() {
    let device = oracle();
    let count = Variable::new(&floats(&[0.], [], &device)).unwrap();
    let mut chain = count.tensor();
    for _ in 0..50_000 {
        count.assign(&(count.tensor() + 1.0));
        assert!(live_nodes(&device) < 10_000);
    }
    for _ in 0..50_000 {
        chain = chain + 1.0;
        assert!(live_nodes(&device) < 10_000);
    }
    assert_exact(&count.tensor(), &[50_000.]);
    assert_exact(&chain, &[50_000.]);
}

fn on_a_small_stack(test: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(512 << 10).spawn(test).unwrap().join().unwrap();
}

#[test]
fn a_deep_chain_is_differentiated_and_dropped_without_recursion() {
    on_a_small_stack(|| {
        let device = oracle();
        let x = parameter(&[3.], [], &device);
        let chain = || (0..100_000).fold(x.tensor(), |y, _| -y);
        drop(chain());
        assert_exact(&gradients_of(&chain(), [&x])[0], &[1.]);
        assert_eq!(live_nodes(&device), 1);
    });
}

#[test]
fn a_deep_chain_compiles_without_recursion() {
    on_a_small_stack(|| {
        let device = Device::cpu().unwrap();
        let x = parameter(&[3., 4.], [2], &device);
        let step = || {
            let y = (0..10_000).fold(x.tensor(), |y, _| (y + 1.0).reshape([1, 2]).t().reshape([2]));
            let [gradient] = gradients_of(&y.square(), [&x]);
            gradient
        };
        assert_exact(&device.step(step).unwrap(), &[20_006., 20_008.]);
    });
}

#[test]
fn a_repeat_that_is_held_takes_the_memory_of_what_it_repeats() {
    let device = oracle();
    let repeated = Tensor::arange(4, &device).to(F32).expand([10_000, 4]);
    assert_exact(&repeated.sum(), &[60_000.]);
    assert_eq!(device.stats().live_bytes(), 16);
}

#[test]
fn dropping_everything_frees_everything() {
    let device = oracle();
    let weight = Parameter::new(&Tensor::randn([4, 4], &device)).unwrap();
    let output = autocast(BF16, || weight.tensor().matmul(&weight.tensor()));
    let gradients = output.sum().backward_with_graph();
    weight.assign(gradients.get(&weight).unwrap());
    device.flush().unwrap();
    weight.assign(&weight.tensor().exp());
    drop((weight, output, gradients));
    assert_eq!((live_nodes(&device), device.stats().live_bytes()), (0, 0));
}
