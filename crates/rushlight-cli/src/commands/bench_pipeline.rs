//! `rushlight bench pipeline`.

use std::time::Instant;

use clap::Args;
use rushlight::comm::{Communicator, Pipeline};
use rushlight::{DType, Error, ErrorKind, Result, Stream, Tensor};
use rushlight_train::Computing;
use rushlight_train::parse::positive;
use serde_json::json;

use crate::output;
use crate::ranks::RankFlags;
use crate::signals::Signals;

/// Rounds that set up connections and memory, and are not timed.
const WARM_UP: usize = 2;

#[derive(Args)]
pub struct Flags {
    /// How many tensors go from rank 0 to rank 1
    #[arg(long, value_name = "N", value_parser = positive, default_value_t = 1024)]
    tensors: usize,
    /// The size of each, in KiB
    #[arg(long, value_name = "N", value_parser = positive, default_value_t = 16)]
    kib: usize,
    /// Timed rounds of each way, of which the median counts
    #[arg(long, value_name = "N", value_parser = positive, default_value_t = 9)]
    rounds: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    ranks: RankFlags,
    #[command(flatten)]
    computing: Computing,
}

pub fn run(flags: &Flags, signals: &Signals) -> Result<()> {
    let first = |_: &_, comm: Option<&Communicator>| {
        let Some(comm) = comm.filter(|comm| comm.size() == 2) else {
            let message = "this needs two ranks: list two devices, or use a launcher";
            return Err(Error::new(ErrorKind::Invalid, message));
        };
        let [each, packed] = measure(flags, comm)?;
        let (Flags { tensors, kib, .. }, transport) = (flags, comm.transport());
        match (comm.rank(), flags.json) {
            (0, true) => output::result(json!({
                "transport": transport, "tensors": tensors, "kib": kib,
                "one_send_each_ms": each, "pipeline_ms": packed, "speedup": each / packed,
            })),
            (0, false) => output::result(format_args!(
                "{tensors} tensors of {kib} KiB over {transport}: {each:.2} ms with one send each, \
                 {packed:.2} ms through the pipeline ({:.2}x)",
                each / packed
            )),
            _ => Ok(()),
        }
    };
    let (ranks, computing) = (flags.ranks.open(signals)?, &flags.computing);
    let dtype = computing.chosen_dtype().unwrap_or(ranks.device().info().preferred_dtype());
    ranks.announce(&computing.precision(dtype));
    ranks.run(first, |comm| measure(flags, comm).map(drop))
}

/// The milliseconds with one send each and through the pipeline, which take turns.
fn measure(flags: &Flags, comm: &Communicator) -> Result<[f64; 2]> {
    comm.agree("the sizes", &format!("{} x {} x {}", flags.tensors, flags.kib, flags.rounds))?
        .wait()?;
    let (device, shape) = (comm.device(), [flags.kib.saturating_mul(1024)]);
    let contents = |at: usize| vec![(at % 251) as u8; shape[0]];
    let tensor = |at| Tensor::from_bytes(contents(at), shape, DType::U8, device);
    let to_send = if comm.rank() == 0 { flags.tensors } else { 0 };
    let sent = Vec::from_iter((0..to_send).map(tensor));
    sent.iter().try_for_each(|tensor| Stream::main(device).upload(tensor))?;
    let (layouts, mut pipeline) =
        (vec![(&shape[..], DType::U8); flags.tensors], Pipeline::new(comm)?);

    let mut transfer = |is_packed: bool| match (comm.rank(), is_packed) {
        (0, true) => pipeline.send(&sent, 1).map(|_| Vec::new()),
        (_, true) => pipeline.receive(&layouts, 0),
        (0, false) => {
            sent.iter().try_for_each(|it| comm.send(it, 1).map(drop)).map(|()| Vec::new())
        }
        (_, false) => {
            let posted = layouts.iter().map(|&(shape, dtype)| comm.receive(shape, dtype, 0));
            posted.collect::<Result<Vec<_>>>()?.into_iter().map(|it| it.ordered()).collect()
        }
    };
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..WARM_UP + flags.rounds {
        for (is_packed, times) in [false, true].into_iter().zip(&mut times) {
            comm.barrier()?.wait()?;
            let began = Instant::now();
            let received = transfer(is_packed)?;
            device.synchronize()?;
            comm.barrier()?.wait()?;
            if round >= WARM_UP {
                times.push(began.elapsed().as_secs_f64() * 1e3);
            }
            if round != 1 {
                continue;
            }
            for (at, tensor) in received.iter().enumerate() {
                if tensor.to_bytes()? != contents(at) {
                    let message = format!("tensor {at} arrived damaged");
                    return Err(Error::new(ErrorKind::Device, message));
                }
            }
        }
    }
    comm.close()?;
    Ok(times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    }))
}
