//! What each operation gives, and what a mismatch does.

use rushlight::comm::{Communicator, ReduceOp};
use rushlight::prelude::*;
use rushlight::{Result, testing};

use super::{cpus, on_devices, on_ranks, options};
use crate::support::assert_error;

pub fn check_every_operation(comm: &Communicator) -> Result<()> {
    let (rank, size, device) = (comm.rank(), comm.size(), comm.device());
    let of_rank = |rank: usize| [rank as f32 + 1.0, -2.0 * rank as f32];
    let own = Tensor::from_vec(of_rank(rank).to_vec(), [2], device);
    let (count, triangle) = (size as f32, (size * (size - 1) / 2) as f32);

    // Several are under way at once, and one has lazy work behind it.
    let sum = comm.all_reduce(&(&own * 2.0), ReduceOp::Sum)?;
    let [least, most] = [ReduceOp::Min, ReduceOp::Max].map(|by| comm.all_reduce(&own, by));
    let (all, last) = (comm.all_gather(&own)?, comm.broadcast(&own, size - 1)?);
    assert_eq!(last.wait()?.to_vec::<f32>()?, of_rank(size - 1));
    assert!(sum.is_complete());
    assert_eq!(sum.ordered()?.to_vec::<f32>()?, [2.0 * (triangle + count), -4.0 * triangle]);
    assert_eq!(least?.wait()?.to_vec::<f32>()?, [1.0, of_rank(size - 1)[1]]);
    assert_eq!(most?.wait()?.to_vec::<f32>()?, [count, 0.0]);
    let all = all.wait()?;
    assert_eq!(all.shape(), [size, 2]);
    assert_eq!(all.to_vec::<f32>()?, Vec::from_iter((0..size).flat_map(of_rank)));
    let row = comm.reduce_scatter(&all, ReduceOp::Sum)?.wait()?;
    assert_eq!(row.to_vec::<f32>()?, of_rank(rank).map(|value| value * count));

    let bf16 = Tensor::from_bytes(vec![0xc0, 0x3f], [], DType::BF16, device);
    assert_eq!(comm.all_reduce(&bf16, ReduceOp::Sum)?.wait()?.item::<f32>()?, 1.5 * count);
    let large = Tensor::from_vec(vec![(1_i64 << 40) + 1], [], device);
    let total = comm.all_reduce(&large, ReduceOp::Sum)?.wait()?.item::<i64>()?;
    assert_eq!(total, ((1 << 40) + 1) * size as i64);
    let nothing = Tensor::from_vec(Vec::<f32>::new(), [0], device);
    assert_eq!(comm.all_gather(&nothing)?.wait()?.shape(), [size, 0]);

    if rank > 0 {
        comm.send(&own, 0)?.wait()?;
    } else {
        for peer in comm.peers() {
            let received = comm.receive([2], DType::F32, peer)?.wait()?;
            assert_eq!(received.to_vec::<f32>()?, of_rank(peer));
        }
    }
    assert_eq!(comm.broadcast_text(&"é".repeat(rank + 1), 0)?, "é");
    comm.barrier()?.wait()
}

#[test]
fn every_operation_gives_what_it_should() {
    for size in 1..=3 {
        on_ranks(size, |comm| check_every_operation(comm).and_then(|()| comm.close()));
    }
}

#[test]
fn ranks_may_have_devices_of_different_kinds() {
    let devices = [testing::devices(), vec![testing::oracle()]].concat();
    on_devices(&devices, options(), |comm| check_every_operation(&comm).unwrap());
}

#[test]
fn a_variable_is_sent_as_it_was_when_submitted() {
    let received = on_ranks(2, |comm| {
        let variable = Variable::new(&Tensor::ones([3], DType::F32, comm.device()))?;
        let handle = comm.all_reduce(&variable.tensor(), ReduceOp::Sum)?;
        comm.device().step(|| variable.assign(&(variable.tensor() * 10.0)))?;
        handle.wait()?.to_vec::<f32>()
    });
    assert_eq!(received, [[2.0; 3]; 2]);
}

#[test]
fn a_mismatch_of_size_or_type_is_an_error_on_every_rank_that_names_both_sides() {
    let cases = [(4, DType::F32, "of 4 f32"), (6, DType::BF16, "of 6 bf16")];
    for (count, dtype, other_side) in cases {
        on_devices(&cpus(2), options(), |comm| {
            let (count, dtype) = if comm.rank() == 0 { (6, DType::F32) } else { (count, dtype) };
            let tensor = Tensor::ones([count], dtype, comm.device());
            let sum = comm.all_reduce(&tensor, ReduceOp::Sum).and_then(|sum| sum.wait());
            assert_error(sum, &["rank 0 has `all-reduce (sum) of 6 f32`", other_side]);
        });
    }
}

#[test]
fn two_ranks_that_both_send_first_are_told_so() {
    on_devices(&cpus(2), options(), |comm| {
        let sent = comm.send(&Tensor::ones([1], DType::F32, comm.device()), 1 - comm.rank());
        assert_error(sent.and_then(|sent| sent.wait()), &["0 to rank 1`", "1 to rank 0`"]);
    });
}

#[test]
fn ranks_that_disagree_learn_on_which_line() {
    on_devices(&cpus(3), options(), |comm| {
        let description = format!("seed 1\nlr {}", if comm.rank() == 2 { "0.25" } else { "1" });
        let agreed = comm.agree("the settings", &description).and_then(|it| it.wait());
        assert_error(
            agreed,
            &["the settings", "disagree:\n  rank 0 has `lr 1` where rank 2 has `lr 0.25`"],
        );
    });
}
