//! Timing each step of a plan, for `RUSHLIGHT_PROFILE=1`.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::{Duration, Instant};

use rushlight_ir::Plan;

/// The first run that ends with a report. Each later report takes ten times as many runs.
const FIRST_REPORT: usize = 5;

/// Shorter plans, such as those that initialize weights, would bury the reports that matter.
const FEWEST_STEPS: usize = 8;

/// The shortest time of each step so far, which other processes disturb less than its mean.
pub struct Profile {
    best: Vec<Duration>,
    runs: usize,
    next_report: usize,
}

impl Profile {
    pub fn if_wanted(steps: usize) -> Option<Profile> {
        let wanted = std::env::var_os("RUSHLIGHT_PROFILE").is_some_and(|value| value == "1");
        (wanted && steps >= FEWEST_STEPS).then(|| Profile::new(steps))
    }

    fn new(steps: usize) -> Profile {
        Profile { best: vec![Duration::MAX; steps], runs: 0, next_report: FIRST_REPORT }
    }

    /// Calls `launch` with each step's number, and returns a report if one is due.
    pub fn run(&mut self, plan: &Plan, mut launch: impl FnMut(usize)) -> Option<String> {
        for (step, best) in self.best.iter_mut().enumerate() {
            let start = Instant::now();
            launch(step);
            *best = start.elapsed().min(*best);
        }
        self.runs += 1;
        (self.runs == self.next_report).then(|| {
            self.next_report *= 10;
            self.report(plan)
        })
    }

    /// Sums the steps that print alike, slowest first.
    fn report(&self, plan: &Plan) -> String {
        let mut alike: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for (number, step) in plan.steps.iter().enumerate() {
            alike.entry(step.action.to_string()).or_default().push(number);
        }
        let time = |steps: &[usize]| steps.iter().map(|&step| self.best[step]).sum::<Duration>();
        let mut sets = Vec::from_iter(alike);
        sets.sort_by_cached_key(|(_, steps)| std::cmp::Reverse(time(steps)));
        let total = self.best.iter().sum::<Duration>().as_secs_f64() * 1e3;
        let (runs, count) = (self.runs, self.best.len());
        let mut text = format!("profile, best of {runs} runs: {total:.3} ms in {count} steps\n");
        text += "       ms  share count  first\n";
        for (title, steps) in sets {
            let (time, count, first) = (time(&steps).as_secs_f64() * 1e3, steps.len(), steps[0]);
            let (share, source) = (100.0 * time / total, plan.steps[first].source);
            let _ =
                writeln!(text, "{time:9.3} {share:5.1}% {count:5} {first:6}  {title}  {source}");
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use rushlight_ir::plan::{Action, Place, Region};

    use super::*;

    #[test]
    fn reports_grow_rarer_and_count_equal_steps_together() {
        let to = Place { region: Region::Arena(0), offset: 0 };
        let fills = [8, 4, 8].map(|bytes| Action::Fill { to, bytes, byte: 0 });
        let plan = crate::tests::plan_of(&fills, 8);
        let (mut profile, mut launched) = (Profile::new(3), Vec::new());
        let mut run = |number| Some((number, profile.run(&plan, |step| launched.push(step))?));
        let reports: Vec<_> = (1..=60).filter_map(&mut run).collect();
        assert_eq!(launched, [0, 1, 2].repeat(60));
        assert!(matches!(reports[..], [(5, _), (50, _)]));
        assert!(reports[0].1.contains("    2      0  fill 8 bytes"), "{}", reports[0].1);
    }
}
