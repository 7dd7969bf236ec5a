//! Data-parallel training.

use rushlight::Result;
use rushlight::comm::{Communicator, DataParallel, Options, ReduceOp, Transport};
use rushlight::prelude::*;

/// Fits a line to `3x` at this rank's point, and returns the greatest slope of any rank.
pub fn fit_slope(transport: Box<dyn Transport>, device: &Device) -> Result<f32> {
    let comm = Communicator::new(transport, device, Options::new())?;
    let model = Linear::without_bias(1, 1, device)?;
    let mut parallel = DataParallel::new(&comm, &model)?;
    let mut optimizer = Sgd::new(&model)?.lr(0.1);
    let x = Tensor::from_vec(vec![comm.rank() as f32 + 1.0], [1, 1], device);
    for _ in 0..30 {
        let loss = || model.forward(&x).mse_loss(&(&x * 3.0), Reduction::Sum);
        let (gradients, _) = parallel.gradients(1, || loss().backward())?;
        parallel.update(&mut optimizer, gradients)?;
    }
    let slope = comm.all_reduce(&model.weight().tensor().detach(), ReduceOp::Max)?.wait()?.item();
    comm.close()?;
    slope
}

#[test]
fn two_threads_find_the_slope() {
    let spawn = |transport| std::thread::spawn(|| fit_slope(transport, &Device::cpu()?));
    for rank in Vec::from_iter(rushlight::comm::threads(2).into_iter().map(spawn)) {
        assert!((rank.join().unwrap().unwrap() - 3.0).abs() < 1e-4);
    }
}
