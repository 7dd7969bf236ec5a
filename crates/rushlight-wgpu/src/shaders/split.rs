//! Cuts a job into dispatches that are within the device's limits.

use rushlight_ir::{Error, Result};

use super::Dispatch;
use super::job::{Arg, Args, Grid, Job};
use super::template::Template;
use super::windows::{Window, windows};
use crate::capabilities::Capabilities;

/// Shaders count in 32 bits, and their loops step a little past the end.
const LARGEST_SIZE: usize = u32::MAX as usize - (1 << 20);

/// Halves the job's grid until each part has few enough workgroups, bindings and work.
pub(super) fn split(job: &Job, device: &Capabilities, into: &mut Vec<Dispatch>) -> Result<()> {
    check_sizes(job, device)?;
    let bindings = |grid: &Grid| {
        let pages = |window: &Window| window.pages(device.page_bytes).len();
        windows(&job.operands, grid).iter().map(pages).sum::<usize>()
            + usize::from(job.checks_indices)
    };
    let mut pending: Vec<Grid> = vec![job.groups.map(|count| 0..count)];
    while let Some(grid) = pending.pop() {
        let divisible = (0..3).rev().filter(|&dimension| grid[dimension].len() > 1);
        let dimension = if bindings(&grid) > device.storage_buffers {
            let after_halving = |&dimension: &usize| {
                let [first, second] = halves(&grid, dimension).map(|half| bindings(&half));
                (first + second, usize::MAX - grid[dimension].len())
            };
            Some(divisible.min_by_key(after_halving).ok_or_else(|| too_large(job, device))?)
        } else {
            let is_slow = work(job, &grid) > device.submission_work;
            divisible.clone().find(|&dimension| is_slow || grid[dimension].len() > device.groups)
        };
        match dimension {
            Some(dimension) => pending.extend(halves(&grid, dimension).into_iter().rev()),
            None => into.push(dispatch(job, &grid, device)?),
        }
    }
    Ok(())
}

fn halves(grid: &Grid, dimension: usize) -> [Grid; 2] {
    let middle = grid[dimension].start + grid[dimension].len() / 2;
    let [mut first, mut second] = [grid.clone(), grid.clone()];
    (first[dimension].end, second[dimension].start) = (middle, middle);
    [first, second]
}

fn work(job: &Job, grid: &Grid) -> u64 {
    grid.iter().fold(job.work, |work, groups| work.saturating_mul(groups.len() as u64))
}

fn dispatch(job: &Job, grid: &Grid, device: &Capabilities) -> Result<Dispatch> {
    let (mut args, mut bindings, mut code) = (Args::default(), Vec::new(), String::new());
    args.sizes([("x", grid[0].start), ("y", grid[1].start), ("z", grid[2].start)]);
    args.0.extend_from_slice(&job.args.0);
    for window in windows(&job.operands, grid) {
        let smallest = window.operands.iter().fold(4, |size, o| o.dtype.size().min(size));
        if window.bytes.len() / smallest > LARGEST_SIZE {
            return Err(too_many(job, window.bytes.len() / smallest));
        }
        window.bind(device.page_bytes, &mut bindings, &mut args, &mut code);
    }
    if job.checks_indices {
        let mut template = Template::default().set("BINDING", bindings.len() + 1);
        code += &template.expand(include_str!("wgsl/fault.wgsl"));
    }
    if code.contains("_f16(") || job.code.contains("_f16(") {
        let mut template = Template::default().set("BY_DEVICE", device.converts_f16);
        code += &template.expand(include_str!("wgsl/halves.wgsl"));
    }
    let mut header = Template::default().list("FIELDS", args.0.iter().map(|(name, _)| name));
    Ok(Dispatch {
        name: job.name.clone(),
        source: header.expand(include_str!("wgsl/args.wgsl")) + &code + &job.code,
        args: args.0.into_iter().map(|(_, arg)| arg).collect(),
        bindings,
        checks_indices: job.checks_indices,
        groups: grid.clone().map(|groups| groups.len() as u32),
        work: work(job, grid),
    })
}

fn check_sizes(job: &Job, device: &Capabilities) -> Result<()> {
    let sizes = job.args.0.iter().filter_map(|(_, arg)| match arg {
        Arg::Size(size) => Some(*size),
        _ => None,
    });
    let lengths = job.operands.iter().map(|operand| operand.len);
    if let Some(size) = sizes.chain(lengths).chain(job.groups).find(|&size| size > LARGEST_SIZE) {
        return Err(too_many(job, size));
    }
    if job.rounds > device.loop_rounds {
        return Err(Error::Unsupported(format!(
            "{} needs a loop of {} rounds, and this driver ends loops after {}",
            job.name, job.rounds, device.loop_rounds
        )));
    }
    Ok(())
}

fn too_many(job: &Job, count: usize) -> Error {
    Error::Unsupported(format!(
        "{} counts to {count}, and wgpu shaders count to at most {LARGEST_SIZE}",
        job.name
    ))
}

fn too_large(job: &Job, device: &Capabilities) -> Error {
    let largest = job.operands.iter().map(|operand| operand.len * operand.dtype.size()).max();
    Error::Unsupported(format!(
        "{} on a tensor of {} bytes is over the device's limit of {} storage buffers of {} bytes each",
        job.name,
        largest.unwrap_or(0),
        device.storage_buffers,
        device.page_bytes
    ))
}
