//! A profile as text.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use super::labels::Label;
use super::modules::without_numbers;
use super::phase::Phase;
use super::{Counts, HostWork, Profile, Slice};
use crate::error::Bytes;

/// The rows of a table by time. The rest are summed in one more.
const ROWS: usize = 30;
const TENSOR_ROWS: usize = 10;

#[derive(Default)]
struct Row {
    time: Duration,
    calls: usize,
    bytes: f64,
    flops: f64,
}

fn ms(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

impl Display for Profile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.summary(f)?;
        self.table(f, "kernel", |label| label.name.clone())?;
        self.table(f, "module", |label| match &*label.module {
            "" => "(none)".into(),
            module => without_numbers(module),
        })?;
        self.memory(f)
    }
}

impl Profile {
    fn summary(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Counts { steps, runs, misses, untimed, is_cut_short } = self.counts;
        let (total, kernels) = (ms(self.kernel_time()), self.kernels().count());
        writeln!(f, "Profile of {steps} steps on {}", self.device)?;
        write!(f, "Device:  {kernels} kernels in {total:.2} ms")?;
        if steps > 0 {
            write!(f, ", {:.2} ms a step", total / steps as f64)?;
        }
        for phase in [Phase::Forward, Phase::Backward, Phase::Update, Phase::Copy] {
            let launches = self.launches.iter().filter(|launch| launch.what.phase == phase);
            let separator = if matches!(phase, Phase::Forward | Phase::Copy) { ';' } else { ',' };
            let time = ms(launches.map(Slice::duration).sum());
            write!(f, "{separator} {} {time:.2} ms", phase.name())?;
        }
        let [record, submit, compile] = [HostWork::Record, HostWork::Submit, HostWork::Compile]
            .map(|work| ms(self.host.iter().filter(|s| s.what == work).map(Slice::duration).sum()));
        let submit = (submit - compile).max(0.0);
        writeln!(
            f,
            "\nHost:    recording {record:.2} ms, compiling {compile:.2} ms, submitting {submit:.2} ms"
        )?;
        writeln!(
            f,
            "Plans:   {} hits, {misses} misses; since the device opened, {} misses took {:.2} ms to compile",
            runs.saturating_sub(misses),
            self.lifetime.misses,
            ms(self.lifetime.compile_time)
        )?;
        if untimed > 0 {
            writeln!(f, "Left out: {untimed} launches that the device gave no valid time")?;
        }
        if is_cut_short {
            writeln!(f, "Left out: all later work, since the profile was full")?;
        }
        Ok(())
    }

    fn table(
        &self,
        f: &mut Formatter<'_>,
        heading: &str,
        key: impl Fn(&Label) -> String,
    ) -> fmt::Result {
        let mut rows: BTreeMap<(String, &str), Row> = BTreeMap::new();
        for kernel in self.kernels() {
            let row = rows.entry((key(&kernel.what), kernel.what.phase.name())).or_default();
            row.time += kernel.duration();
            row.calls += 1;
            row.bytes += kernel.what.bytes as f64;
            row.flops += kernel.what.flops as f64;
        }
        let mut rows = Vec::from_iter(rows);
        rows.sort_by_key(|(_, row)| Reverse(row.time));
        if rows.len() > ROWS + 1 {
            let rest = rows.split_off(ROWS);
            let time = rest.iter().map(|(_, row)| row.time).sum();
            let calls = rest.iter().map(|(_, row)| row.calls).sum();
            let name = format!("({} more)", rest.len());
            rows.push(((name, ""), Row { time, calls, ..Row::default() }));
        }
        let total = ms(self.kernel_time()).max(f64::MIN_POSITIVE);
        writeln!(f, "\n        ms  share   calls     GB/s  TFLOP/s  pass      {heading}")?;
        for ((name, phase), Row { time, calls, bytes, flops }) in rows {
            let (time, share) = (ms(time), 100.0 * ms(time) / total);
            let (bandwidth, speed) = (rate(bytes / 1e6, time), rate(flops / 1e9, time));
            writeln!(
                f,
                "{time:10.3} {share:5.1}% {calls:7} {bandwidth:>8} {speed:>8}  {phase:8}  {name}"
            )?;
        }
        Ok(())
    }

    fn memory(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(peak) = &self.peak else { return Ok(()) };
        write!(f, "\nMemory:  {} at the peak", Bytes(peak.bytes))?;
        if let Some(step) = &peak.during {
            write!(f, ", during {step}")?;
        }
        writeln!(f, "; {} since the device opened", Bytes(self.lifetime.peak_bytes))?;
        writeln!(f, "        each  count  largest tensors alive")?;
        for alike in peak.tensors.iter().take(TENSOR_ROWS) {
            let bytes = Bytes(alike.bytes).to_string();
            writeln!(f, "{bytes:>12} {:6}  {}", alike.count, alike.origin)?;
        }
        Ok(())
    }
}

fn rate(amount: f64, time: f64) -> String {
    match amount / time {
        rate if !rate.is_normal() => "-".into(),
        rate @ ..1.0 => format!("{rate:.3}"),
        rate @ ..100.0 => format!("{rate:.1}"),
        rate => format!("{rate:.0}"),
    }
}
