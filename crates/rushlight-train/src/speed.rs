//! Measures a run's steady speed.

use std::time::{Duration, Instant};

/// The pace of a run's steps. Evaluation is left out, and so are the first steps, which compile,
/// once there are later ones.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Speed {
    /// The mean time of a step.
    pub step_time: Duration,
    /// Token positions computed each second, which is what the benchmark counts.
    pub tokens_per_second: f64,
    /// The same without the padding of an epoch's last batch.
    pub scored_tokens_per_second: f64,
}

pub(crate) struct Stopwatch {
    start: Instant,
    steps: usize,
    tokens: usize,
    scored: usize,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { start: Instant::now(), steps: 0, tokens: 0, scored: 0 }
    }

    /// Counts a step that has ended.
    pub fn lap(&mut self, tokens: usize, scored: usize) -> Speed {
        self.steps += 1;
        self.tokens += tokens;
        self.scored += scored;
        let elapsed = self.start.elapsed();
        Speed {
            step_time: elapsed.div_f64(self.steps as f64),
            tokens_per_second: self.tokens as f64 / elapsed.as_secs_f64(),
            scored_tokens_per_second: self.scored as f64 / elapsed.as_secs_f64(),
        }
    }

    /// Leaves out a time in which no step ran.
    pub fn exclude(&mut self, pause: Duration) {
        self.start += pause;
    }
}
