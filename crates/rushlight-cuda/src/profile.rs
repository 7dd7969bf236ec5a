//! Timing each step of a plan, for `RUSHLIGHT_PROFILE=1`.

use std::collections::HashMap;
use std::fmt::Write;

use rushlight_ir::kernel::{Kernel, Operand};
use rushlight_ir::plan::{Action, AttentionProblem, Matmul};
use rushlight_ir::{Plan, Result};

use crate::driver::{Context, Event, Stream};
use crate::launch::Launch;

/// The first run that ends with a report. Each later report takes ten times as many runs.
const FIRST_REPORT: usize = 5;

/// The times of a program's steps, summed over its runs but the first, which loads kernels.
pub(crate) struct Profile {
    /// One before each step, and one after the last.
    marks: Vec<Event>,
    milliseconds: Vec<f64>,
    runs: usize,
    next_report: usize,
}

impl Profile {
    pub fn is_wanted() -> bool {
        std::env::var_os("RUSHLIGHT_PROFILE").is_some_and(|value| value == "1")
    }

    pub fn new(context: Context, steps: usize) -> Result<Profile> {
        let marks = (0..=steps).map(|_| Event::timed(context)).collect::<Result<_>>()?;
        Ok(Profile { marks, milliseconds: vec![0.0; steps], runs: 0, next_report: FIRST_REPORT })
    }

    /// Queues each step between two events, and waits for the last.
    pub fn run(&mut self, stream: &Stream, launch: impl Fn(usize) -> Result<()>) -> Result<()> {
        let steps = self.milliseconds.len();
        for step in 0..steps {
            self.marks[step].record(stream)?;
            launch(step)?;
        }
        self.marks[steps].record(stream)?;
        self.marks[steps].wait()?;
        self.runs += 1;
        if self.runs > 1 {
            for (total, pair) in self.milliseconds.iter_mut().zip(self.marks.windows(2)) {
                *total += f64::from(pair[1].milliseconds_since(&pair[0])?);
            }
        }
        Ok(())
    }

    /// If one is due: the mean time of each step, and then of each set of equal steps.
    pub fn report(&mut self, plan: &Plan, launches: &[Launch]) -> Option<String> {
        if self.runs < self.next_report {
            return None;
        }
        self.next_report *= 10;
        let times: Vec<f64> =
            self.milliseconds.iter().map(|total| total / (self.runs - 1) as f64).collect();
        let total: f64 = times.iter().sum();
        let mut text = format!("profile of runs 2 to {}, by step\n step        ms\n", self.runs);
        let mut equal: HashMap<(String, Option<&Kernel>), Vec<usize>> = HashMap::new();
        for (number, (step, launch)) in plan.steps.iter().zip(launches).enumerate() {
            let title = title(&step.action, launch);
            let _ = writeln!(text, "{number:5} {:9.3}  {title}  {}", times[number], step.source);
            let kernel = match &step.action {
                Action::Kernel { kernel, .. } => Some(&**kernel),
                _ => None,
            };
            equal.entry((title, kernel)).or_default().push(number);
        }

        let time_of = |steps: &[usize]| steps.iter().map(|&step| times[step]).sum::<f64>();
        let mut sets: Vec<_> =
            equal.into_iter().map(|((title, _), steps)| (title, steps)).collect();
        sets.sort_by(|(_, a), (_, b)| time_of(b).total_cmp(&time_of(a)).then(a.cmp(b)));
        let _ = writeln!(text, "profile by kind: {total:.3} ms in {} steps", times.len());
        text += "       ms  share count  first           rate\n";
        for (title, steps) in sets {
            let (time, count, first) = (time_of(&steps), steps.len(), steps[0]);
            let (work, unit) = work(&plan.steps[first].action);
            let (share, rate) = (100.0 * time / total, work * count as f64 / (time / 1e3));
            let _ = writeln!(
                text,
                "{time:9.3} {share:5.1}% {count:5} {first:6} {rate:6.0} {unit:7}  {title}"
            );
        }
        Some(text)
    }
}

/// A step's line in the printed plan, and what only this back end knows about it.
fn title(action: &Action, launch: &Launch) -> String {
    match (action, launch) {
        (Action::Kernel { .. }, Launch::Kernels(functions)) => {
            format!("{action}: {}", functions[0])
        }
        (Action::Matmul(_), Launch::Kernels(_)) => format!("{action}, without cuBLASLt"),
        _ => action.to_string(),
    }
}

/// The arithmetic or the memory traffic of a step, and the unit of that per second.
fn work(action: &Action) -> (f64, &'static str) {
    let multiply_adds = |sizes: &[usize]| {
        (2e-12 * sizes.iter().map(|&size| size as f64).product::<f64>(), "TFLOP/s")
    };
    let attention = |problem: &AttentionProblem, matmuls: usize| {
        let keys = if problem.causal { problem.keys.div_ceil(2) } else { problem.keys };
        let AttentionProblem { batch, heads, queries, head_size, .. } = *problem;
        multiply_adds(&[matmuls, batch, heads, queries, keys, head_size])
    };
    let bytes = match action {
        Action::Matmul(Matmul { batch, m, n, k, .. }) => {
            return multiply_adds(&[*batch, *m, *n, *k]);
        }
        Action::Attention(forward) => return attention(&forward.problem, 2),
        Action::AttentionGrad(grad) => return attention(&grad.forward.problem, 5),
        Action::Kernel { kernel, .. } => traffic(kernel),
        Action::IndexAdd(add) => 3 * add.count * add.width * size_of::<f32>(),
        Action::Copy { bytes, .. } => 2 * bytes,
        Action::Fill { bytes, .. } => *bytes,
    };
    (bytes as f64 / 1e9, "GB/s")
}

/// The bytes that a kernel must move. Of a gathered operand, it counts only the strided part.
fn traffic(kernel: &Kernel) -> usize {
    let bytes = |operand: &Operand| {
        let axes = operand.access.rows.iter().chain(&operand.access.cols);
        let elements: usize = axes.filter(|axis| axis.stride > 0).map(|axis| axis.size).product();
        elements * operand.dtype.size()
    };
    kernel.operands.iter().map(bytes).sum()
}
