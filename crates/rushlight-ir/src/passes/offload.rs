//! Offloading with prefetching: lets data wait in host memory, both variables that live there and
//! activations between the passes.
//!
//! ```text
//! a = f(x)                       a = f(x)
//! ...                            ...
//!                                host = copy(a)       a's memory is free from here
//! ...                      →     ...
//!                                b = copy(host)       early enough to be hidden
//! ...                            ...
//! g(a)                           g(b)
//! ```
//!
//! A copy may run beside the steps between it and its data's nearest use, and those steps are its
//! *cover*. A longer cover hides the copy better, and holds the device's memory for longer.

use std::collections::BTreeMap;

use super::emit::Entry;
use super::footprint::Footprint;
use crate::Graph;
use crate::kernel::Instr;
use crate::plan::{Action, BUFFER_ALIGNMENT, Place, Region, Step};

/// How many copies are on their way in each direction: at least this many, and more if they are small.
const IN_FLIGHT: usize = 2;
/// Copies are small while together they take at most one part in so many of the device's memory.
const SMALL_SHARE: usize = 256;
/// The cover of the first and last copies, in steps.
const LEAST_COVER: usize = 16;
/// A variable stays on the device between two uses if no more than these steps lie between them, and
/// other variables of no more than this share of its memory come meanwhile.
const STAY_STEPS: usize = 128;
const STAY_SHARE: usize = 16;

/// The least that is worth keeping on the host, for plans that are sized for `memory_bytes`.
pub fn smallest_offloaded(memory_bytes: usize) -> usize {
    memory_bytes / (1 << 14)
}

/// A step that touches a region.
#[derive(Clone, Copy)]
struct Use {
    step: usize,
    writes: bool,
}

/// Some neighbouring uses of data, for which it is on the device.
struct Visit {
    /// What the steps call the data now, and what they are to call it.
    region: Region,
    on_device: Region,
    on_host: Place,
    bytes: usize,
    uses: Vec<Use>,
    /// Whether the data is copied to the device before these uses.
    arrives: bool,
    /// Whether it is copied to the host after them.
    leaves: bool,
}

impl Visit {
    fn first(&self) -> usize {
        self.uses[0].step
    }

    fn last(&self) -> usize {
        self.uses[self.uses.len() - 1].step
    }
}

/// Inserts the copies, and returns the size of [`Region::Host`]. `Region::Arena(i)` stands for a
/// temporary of `temporaries[i]` bytes, and the entries' origins are nodes of `graph`.
pub(super) fn insert_copies(
    entries: &mut Vec<Entry>,
    temporaries: &mut Vec<usize>,
    graph: &Graph,
    memory_bytes: usize,
) -> usize {
    if !graph.economy.offloads_activations && !graph.inputs.iter().any(|input| input.on_host) {
        return 0;
    }
    let (of_inputs, of_temporaries) = uses(entries, graph);
    let mut visits = variables(&of_inputs, graph, memory_bytes, temporaries);
    let mut host_bytes = 0usize;
    for (temporary, mut early) in of_temporaries {
        let bytes = temporaries[temporary];
        if bytes < smallest_offloaded(memory_bytes) {
            continue;
        }
        let Some(turn) = turning_point(&early, entries, graph) else { continue };
        let (region, on_host) =
            (Region::Arena(temporary), Place { region: Region::Host, offset: host_bytes });
        host_bytes = host_bytes.saturating_add(bytes.next_multiple_of(BUFFER_ALIGNMENT));
        let late = early.split_off(turn);
        let visit = |on_device, uses, arrives: bool| Visit {
            region,
            on_device,
            on_host,
            bytes,
            uses,
            arrives,
            leaves: !arrives,
        };
        visits.extend([visit(region, early, false), visit(fresh(bytes, temporaries), late, true)]);
    }
    rewrite(entries, &visits, memory_bytes / SMALL_SHARE);
    host_bytes
}

fn fresh(bytes: usize, temporaries: &mut Vec<usize>) -> Region {
    temporaries.push(bytes);
    Region::Arena(temporaries.len() - 1)
}

type Uses = BTreeMap<usize, Vec<Use>>;

/// Those of each input on the host, and of each temporary if they may go there.
fn uses(entries: &[Entry], graph: &Graph) -> (Uses, Uses) {
    let (mut inputs, mut temporaries) = (Uses::new(), Uses::new());
    for (step, (Step { action, .. }, _)) in entries.iter().enumerate() {
        for (region, writes) in Footprint::of(action).regions() {
            let uses = match region {
                Region::Input(input) if graph.inputs[input].on_host => {
                    inputs.entry(input).or_default()
                }
                Region::Arena(temporary) if graph.economy.offloads_activations => {
                    temporaries.entry(temporary).or_default()
                }
                _ => continue,
            };
            match uses.last_mut() {
                Some(last) if last.step == step => last.writes |= writes,
                // Some rows of a table cross the bus sooner than all of it, while it is unchanged.
                None if only_gathers(action, region) => {}
                _ => uses.push(Use { step, writes }),
            }
        }
    }
    (inputs, temporaries)
}

fn only_gathers(action: &Action, region: Region) -> bool {
    let Action::Kernel { kernel, places } = action else { return false };
    let is_gathered = |operand: usize| {
        kernel.gathers_from(operand)
            && kernel.body.iter().all(|(_, instr)| *instr != Instr::Load(operand))
    };
    (0..places.len()).filter(|&operand| places[operand].region == region).all(is_gathered)
}

fn variables(
    uses: &Uses,
    graph: &Graph,
    memory_bytes: usize,
    temporaries: &mut Vec<usize>,
) -> Vec<Visit> {
    let by_step = uses.iter().flat_map(|(&input, uses)| uses.iter().map(move |&it| (input, it)));
    let mut by_step = Vec::from_iter(by_step);
    by_step.sort_by_key(|(_, it)| it.step);
    let (mut visits, mut arrived) = (Vec::<Visit>::new(), 0usize);
    // Each input's latest visit, and how much had arrived by its last use.
    let mut latest: BTreeMap<usize, (usize, usize)> = BTreeMap::new();
    for (input, next) in by_step {
        let stays = |&(visit, then): &(usize, usize)| {
            let gap = next.step - visits[visit].last();
            gap <= 1 || (gap <= STAY_STEPS && arrived - then <= memory_bytes / STAY_SHARE)
        };
        let visit = match latest.get(&input).copied().filter(stays) {
            Some((visit, _)) => visit,
            None => {
                let (region, bytes) = (Region::Input(input), graph.inputs[input].bytes);
                let (on_device, on_host) = (fresh(bytes, temporaries), Place { region, offset: 0 });
                let (uses, arrives, leaves) = (Vec::new(), true, false);
                visits.push(Visit { region, on_device, on_host, bytes, uses, arrives, leaves });
                arrived = arrived.saturating_add(bytes);
                visits.len() - 1
            }
        };
        visits[visit].uses.push(next);
        visits[visit].leaves |= next.writes;
        latest.insert(input, (visit, arrived));
    }
    visits
}

/// How many of a temporary's uses come before the backward pass, if it is what a recomputed block
/// starts from, or the result of a library op such as attention. Other activations are too many
/// for the bus.
fn turning_point(uses: &[Use], entries: &[Entry], graph: &Graph) -> Option<usize> {
    let turn = uses.iter().position(|it| entries[it.step].0.source.backward)?;
    let recomputes =
        |it: &Use| entries[it.step].1.iter().any(|&node| graph.nodes[node].source.in_block);
    let maker = &entries[uses[0].step].0.action;
    if maker.collective().is_some() {
        return None;
    }
    let is_from_library = matches!(maker, Action::Library(_));
    let waits = turn > 0 && uses[turn].step - uses[turn - 1].step > 2 * LEAST_COVER;
    (waits && (is_from_library || uses[turn..].iter().any(recomputes))).then_some(turn)
}

/// For each of some visits in turn, the one that is as many copies earlier as may be in flight.
fn leaders<'a>(visits: &[&'a Visit], small_bytes: usize) -> Vec<Option<&'a Visit>> {
    let leader = |own: usize| {
        let mut bytes = 0usize;
        (0..own).rev().find(|&other| {
            bytes = bytes.saturating_add(visits[other + 1].bytes);
            own - other >= IN_FLIGHT && bytes > small_bytes
        })
    };
    (0..visits.len()).map(|own| leader(own).map(|other| visits[other])).collect()
}

fn rewrite(entries: &mut Vec<Entry>, visits: &[Visit], small_bytes: usize) {
    for visit in visits {
        for it in &visit.uses {
            let places = entries[it.step].0.places_mut();
            places
                .filter(|it| it.region == visit.region)
                .for_each(|it| it.region = visit.on_device);
        }
    }
    // The copies before each step. Those to the host come first, as one back may follow at once.
    let mut copies: Vec<Vec<Entry>> = vec![Vec::new(); entries.len() + 1];
    let mut copy = |position: usize, from, to, visit: &Visit, neighbour: usize| {
        let (step, origins) = &entries[neighbour];
        let action = Action::Copy { from, to, bytes: visit.bytes };
        copies[position]
            .push((Step::new(action, step.source), Vec::from_iter(origins.last().copied())));
    };
    let device_place = |visit: &Visit| Place { region: visit.on_device, offset: 0 };
    let mut firsts: BTreeMap<Region, Vec<usize>> = BTreeMap::new();
    visits.iter().for_each(|visit| firsts.entry(visit.region).or_default().push(visit.first()));

    let mut leaving = Vec::from_iter(visits.iter().filter(|visit| visit.leaves));
    leaving.sort_by_key(|visit| std::cmp::Reverse(visit.last()));
    let mut departures: BTreeMap<Region, Vec<usize>> = BTreeMap::new();
    for (visit, follower) in leaving.iter().zip(leaders(&leaving, small_bytes)).rev() {
        let next_visit = firsts[&visit.region].iter().find(|&&first| first > visit.last());
        let halfway = next_visit.map_or(entries.len(), |next| (visit.last() + next).div_ceil(2));
        let covered = follower.map_or(visit.last() + LEAST_COVER, Visit::last) + 1;
        let position = covered.min(halfway);
        copy(position, device_place(visit), visit.on_host, visit, visit.last());
        departures.entry(visit.region).or_default().push(position);
    }
    let mut arriving = Vec::from_iter(visits.iter().filter(|visit| visit.arrives));
    arriving.sort_by_key(|visit| visit.first());
    for (visit, leader) in arriving.iter().zip(leaders(&arriving, small_bytes)) {
        let covered = leader.map_or(visit.first().saturating_sub(LEAST_COVER), Visit::first);
        let departed = departures.get(&visit.region).into_iter().flatten().copied();
        let position = departed.filter(|&it| it <= visit.first()).fold(covered, usize::max);
        copy(position, visit.on_host, device_place(visit), visit, visit.first());
    }
    let steps = std::mem::take(entries).into_iter().map(Some).chain([None]);
    for (copies, step) in copies.into_iter().zip(steps) {
        entries.extend(copies.into_iter().chain(step));
    }
}
