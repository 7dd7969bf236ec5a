//! `RUSHLIGHT_PROFILE=1`: the time of each dispatch, from the device's timestamps.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

use rushlight_ir::{Plan, Result};

use crate::memory::Memory;
use crate::shaders::Dispatch;
use crate::transfer::Readback;

/// The run that is reported. The first ones also clear new buffers and wake the GPU.
const REPORTED_RUN: usize = 5;
const QUERIES_IN_SET: usize = wgpu::QUERY_SET_MAX_QUERIES as usize;
const TIMESTAMP_BYTES: usize = wgpu::QUERY_SIZE as usize;

pub(crate) struct Profile {
    /// For each dispatch, what it does and its step of the plan.
    labels: Vec<(String, String)>,
    queries: Vec<wgpu::QuerySet>,
    next_query: usize,
    runs: usize,
}

impl Profile {
    pub fn if_wanted(plan: &Plan, steps: &[Vec<Dispatch>], memory: &Memory) -> Option<Profile> {
        std::env::var_os("RUSHLIGHT_PROFILE").filter(|value| !value.is_empty() && value != "0")?;
        let device = &memory.queue.device;
        if !device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            eprintln!("RUSHLIGHT_PROFILE: this device has no timestamps");
            return None;
        }
        let mut labels = Vec::new();
        for (step, dispatches) in plan.steps.iter().zip(steps) {
            let line = step.action.to_string().lines().next().unwrap_or_default().to_owned();
            labels.extend(dispatches.iter().map(|dispatch| (dispatch.name.clone(), line.clone())));
        }
        let (ty, count) = (wgpu::QueryType::Timestamp, QUERIES_IN_SET as u32);
        let set = |_| device.create_query_set(&wgpu::QuerySetDescriptor { label: None, ty, count });
        let sets = 0..(2 * labels.len()).div_ceil(QUERIES_IN_SET);
        let queries = memory.queue.guard(|| sets.map(set).collect()).ok()?;
        Some(Profile { labels, queries, next_query: 0, runs: 0 })
    }

    pub fn next_timestamps(&mut self) -> wgpu::ComputePassTimestampWrites<'_> {
        let query = self.next_query % (2 * self.labels.len());
        self.next_query = query + 2;
        let index = (query % QUERIES_IN_SET) as u32;
        wgpu::ComputePassTimestampWrites {
            query_set: &self.queries[query / QUERIES_IN_SET],
            beginning_of_pass_write_index: Some(index),
            end_of_pass_write_index: Some(index + 1),
        }
    }

    /// Returns whether the run that ended is the one to report.
    pub fn end_run(&mut self) -> bool {
        (self.next_query, self.runs) = (0, self.runs + 1);
        self.runs == REPORTED_RUN
    }

    /// Waits for the latest run and describes it.
    pub fn report(&self, memory: &Arc<Memory>) -> Result<String> {
        let (queue, mut bytes) = (&memory.queue, Vec::new());
        for set in &self.queries {
            let count = QUERIES_IN_SET.min(2 * self.labels.len() - bytes.len() / TIMESTAMP_BYTES);
            let usage = wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC;
            let size = count * TIMESTAMP_BYTES;
            let resolved = memory.buffer(size, usage, size)?;
            queue.guard(|| {
                let mut encoder = queue.device.create_command_encoder(&Default::default());
                encoder.resolve_query_set(set, 0..count as u32, &resolved, 0);
                queue.queue.submit([encoder.finish()]);
            })?;
            bytes.extend(Readback::start(memory, &[(&resolved, size)])?.into_bytes()?);
        }
        let ticks: Vec<u64> = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        Ok(describe(&self.labels, ticks.as_chunks().0, queue.queue.get_timestamp_period().into()))
    }
}

fn describe(labels: &[(String, String)], ticks: &[[u64; 2]], tick_nanoseconds: f64) -> String {
    let (mut text, mut totals) = (String::new(), BTreeMap::<&str, (usize, f64)>::new());
    for ((name, step), &[start, end]) in labels.iter().zip(ticks) {
        let time = match end.checked_sub(start) {
            None => "invalid".into(),
            Some(_) if end == 0 => "unavailable".into(),
            Some(ticks) => {
                let microseconds = ticks as f64 * tick_nanoseconds / 1e3;
                let (count, total) = totals.entry(name).or_default();
                (*count, *total) = (*count + 1, *total + microseconds);
                format!("{microseconds:.1} us")
            }
        };
        _ = writeln!(text, "{time:>12}  {name}: {step}");
    }
    for (name, (count, microseconds)) in totals {
        _ = writeln!(text, "{:>9.3} ms  in {count} x {name}", microseconds / 1e3);
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn reversed_and_missing_timestamps_are_named_and_left_out_of_the_totals() {
        let labels = vec![("fill".to_owned(), "step".to_owned()); 3];
        let report = super::describe(&labels, &[[2000, 1500], [0, 0], [1000, 4000]], 2.0);
        let lines: Vec<&str> = report.lines().map(str::trim).collect();
        let times = ["invalid", "unavailable", "6.0 us"].map(|time| format!("{time}  fill: step"));
        assert_eq!(lines[..3], times);
        assert_eq!(lines[3..], ["0.006 ms  in 1 x fill"]);
    }
}
