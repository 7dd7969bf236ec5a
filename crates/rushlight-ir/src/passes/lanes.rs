//! Stream assignment: lets collectives, and copies to and from the host, run beside the steps that
//! compute. A *lane* is a queue of steps. Back ends ask for this of a finished plan.
//!
//! ```text
//! 0: w = copy(host)       from host: 0
//! 1: a = f(x)         →   main: 1, and then 2 once 0 has ended
//! 2: b = g(a, w)
//! ```
//!
//! Each lane runs its steps in the plan's order. A step waits for another lane only where the two
//! touch the same memory, so every way of running them gives the bits of running them in turn.

use smallvec::SmallVec;

use super::footprint::Footprint;
use crate::Plan;
use crate::plan::{Action, Place, Region, Step};

/// A step is compared with at most this many of another lane, and then waits for the next.
const LONGEST_LEAD: usize = 256;

/// A queue of steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// All that computes.
    Main,
    /// Copies from host memory.
    FromHost,
    /// Copies to it.
    ToHost,
    /// Collectives.
    Peers,
}

impl Lane {
    /// How many there are.
    pub const COUNT: usize = 4;
}

/// Where a step runs, and the steps of other lanes that must have ended first.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Turn {
    pub lane: Lane,
    pub after: SmallVec<[usize; Lane::COUNT]>,
}

impl Plan {
    /// The turn of each step.
    pub fn turns(&self) -> Vec<Turn> {
        let mut lanes: [Vec<(usize, Footprint)>; Lane::COUNT] = Default::default();
        // For each lane, how many steps of each other it has waited for.
        let mut waited_for = [[0; Lane::COUNT]; Lane::COUNT];
        let turn = |(position, step): (usize, &Step)| {
            let (lane, own) = (self.lane_of(&step.action), Footprint::with_workspace(step));
            let mut after = SmallVec::new();
            for other in (0..Lane::COUNT).filter(|&other| other != lane as usize) {
                let (earlier, waited_for) = (&lanes[other], &mut waited_for[lane as usize][other]);
                let must_wait = |&number: &usize| {
                    earlier.len() - number > LONGEST_LEAD || earlier[number].1.conflicts(&own)
                };
                if let Some(number) = (*waited_for..earlier.len()).rev().find(must_wait) {
                    after.push(earlier[number].0);
                    *waited_for = number + 1;
                }
            }
            lanes[lane as usize].push((position, own));
            Turn { lane, after }
        };
        self.steps.iter().enumerate().map(turn).collect()
    }

    fn lane_of(&self, action: &Action) -> Lane {
        let is_on_host = |place: &Place| match place.region {
            Region::Input(input) => self.inputs[input].on_host,
            region => region == Region::Host,
        };
        match action {
            Action::Copy { from, .. } if is_on_host(from) => Lane::FromHost,
            Action::Copy { to, .. } if is_on_host(to) => Lane::ToHost,
            _ if action.collective().is_some() => Lane::Peers,
            _ => Lane::Main,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::Source;
    use crate::random::key;

    #[test]
    fn steps_that_share_memory_are_ordered_and_others_are_not_all() {
        let mut unordered = 0;
        for seed in 0..20 {
            let step = |number: u64| {
                let draw = |part, count: u64| (key(seed, number, part) % count) as usize;
                let place = |region, part| Place { region, offset: 8 * draw(part, 12) };
                let (near, far, bytes) = (place(Region::Arena(0), 0), place(Region::Host, 1), 12);
                let action = match draw(2, 4) {
                    0 => Action::Copy { from: near, to: far, bytes },
                    1 => Action::Copy { from: far, to: near, bytes },
                    _ => Action::Fill { to: near, bytes, byte: 0 },
                };
                Step::new(action, Source::caller())
            };
            let steps = Vec::from_iter((0..100).map(step));
            let turns = Plan { steps: steps.clone(), ..Plan::default() }.turns();
            // For each step, a bit for each that has ended before it starts.
            let mut ended: Vec<u128> = Vec::new();
            for (own, turn) in turns.iter().enumerate() {
                let before = (0..own).rfind(|&other| turns[other].lane == turn.lane);
                let predecessors = turn.after.iter().copied().chain(before);
                ended.push(predecessors.fold(0, |all, other| all | ended[other] | 1 << other));
                for other in (0..own).filter(|other| ended[own] >> other & 1 == 0) {
                    let [one, another] = [own, other].map(|it| Footprint::of(&steps[it].action));
                    assert!(!one.conflicts(&another), "seed {seed}: {own} beside {other}");
                    unordered += 1;
                }
            }
        }
        assert!(unordered > 2000, "{unordered}");
    }
}
