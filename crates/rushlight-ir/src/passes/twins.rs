//! Horizontal fusion of launches, which optimizers know as multi-tensor apply.
//!
//! Steps are *twins* if they run the same kernel and do not depend on each other, as the updates of
//! all parameters of one shape do. They run in one launch:
//!
//! ```text
//! update(w1, g1)       other work
//! other work       →   update on (w1, g1) and (w2, g2)
//! update(w2, g2)
//! ```
//!
//! A kernel that has an equal somewhere in the plan is put off until a step needs its results or
//! its operands' memory, so that its twins can catch up. Independent products of few rows, such as
//! a decoding step's queries, keys and values, share a launch in the same way, and then run
//! *abreast*.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::emit::Entry;
use super::footprint::Footprint;
use crate::kernel::Kernel;
use crate::plan::{Action, Region, Step};
use crate::{DType, Target};

/// A kernel that writes more than this to the arena does not wait. One that reads more waits only
/// until another step writes more.
const SMALL_BYTES: usize = 4 << 20;
/// The most of the arena that the small operands of waiting kernels take.
const MOST_HELD_BYTES: usize = 128 << 20;
/// Bounds the comparisons for each step.
const MOST_WAITING: usize = 1024;

/// Each product that runs abreast of others adds its own code to their kernel.
const MOST_ABREAST: usize = 4;

/// What the members of one step have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Form {
    Kernel(Arc<Kernel>),
    Product(DType),
}

/// Steps that wait to run as one.
struct Set {
    form: Form,
    members: Vec<Entry>,
    footprint: Footprint,
    /// Above that of every set that must run first.
    level: usize,
    held_bytes: usize,
    holds_large: bool,
}

/// `Region::Arena(i)` stands for a temporary of `temporaries[i]` bytes. No step that touches one of
/// the `urgent` inputs is put off.
pub(super) fn gather(
    entries: Vec<Entry>,
    temporaries: &[usize],
    urgent: &FxHashSet<usize>,
    target: &dyn Target,
) -> Vec<Entry> {
    let forms: Vec<_> = entries.iter().map(|(step, _)| form(step, urgent, target)).collect();
    let mut counts: FxHashMap<&Form, usize> = FxHashMap::default();
    forms.iter().flatten().for_each(|form| *counts.entry(form).or_default() += 1);
    if counts.values().all(|&count| count == 1) {
        return entries;
    }
    let mut line = Line::default();
    for (entry, form) in entries.into_iter().zip(&forms) {
        let footprint = Footprint::of(&entry.0.action);
        let [read, written] = [false, true].map(|role| footprint.arena_bytes(temporaries, role));
        let Some(form) = form.as_ref().filter(|form| counts[form] > 1 && written <= SMALL_BYTES)
        else {
            let takes_much = written > SMALL_BYTES;
            line.run(|set| (takes_much && set.holds_large) || set.footprint.conflicts(&footprint));
            line.done.push(entry);
            continue;
        };
        let most = match form {
            Form::Kernel(kernel) => target.most_twins(kernel),
            Form::Product(_) => MOST_ABREAST,
        };
        let set = line.set_for(form, &footprint, most);
        set.members.push(entry);
        set.footprint.extend(footprint);
        set.holds_large |= read > SMALL_BYTES;
        set.held_bytes += written + if read > SMALL_BYTES { 0 } else { read };
        if line.is_full() {
            line.run(|_| true);
        }
    }
    line.run(|_| true);
    line.done
}

/// The form of a step that may wait. A kernel's lacks the alignments that no device has a use for.
fn form(step: &Step, urgent: &FxHashSet<usize>, target: &dyn Target) -> Option<Form> {
    let is_urgent = |region| matches!(region, Region::Input(input) if urgent.contains(&input));
    let Action::Kernel { kernel, places } = &step.action else {
        let dtype = target.runs_abreast_in(&step.action)?;
        let is_urgent = Footprint::of(&step.action).regions().any(|(region, _)| is_urgent(region));
        return (!is_urgent).then_some(Form::Product(dtype));
    };
    if target.most_twins(kernel) < 2 || places.iter().any(|place| is_urgent(place.region)) {
        return None;
    }
    let mut kernel = Kernel::clone(kernel);
    let single_columns = kernel.operands.iter_mut().filter(|one| one.access.cols.is_empty());
    single_columns.for_each(|operand| operand.alignment = operand.dtype.size());
    Some(Form::Kernel(Arc::new(kernel)))
}

/// The steps whose order is settled, and those that are put off.
#[derive(Default)]
struct Line {
    done: Vec<Entry>,
    /// By rising level.
    waiting: Vec<Set>,
}

impl Line {
    /// A set with room that runs after all that conflict with `footprint`.
    fn set_for(&mut self, form: &Form, footprint: &Footprint, most: usize) -> &mut Set {
        let last_conflict = self.waiting.iter().rfind(|set| set.footprint.conflicts(footprint));
        let level = last_conflict.map_or(0, |set| set.level + 1);
        let fits = |set: &Set| set.level >= level && set.members.len() < most && set.form == *form;
        let position = self.waiting.iter().position(fits).unwrap_or_else(|| {
            let position = self.waiting.partition_point(|set| set.level <= level);
            let set = Set {
                form: form.clone(),
                members: Vec::new(),
                footprint: Footprint::empty(),
                level,
                held_bytes: 0,
                holds_large: false,
            };
            self.waiting.insert(position, set);
            position
        });
        &mut self.waiting[position]
    }

    fn is_full(&self) -> bool {
        self.waiting.iter().map(|set| set.held_bytes).sum::<usize>() > MOST_HELD_BYTES
            || self.waiting.iter().map(|set| set.members.len()).sum::<usize>() >= MOST_WAITING
    }

    /// Ends the wait of the sets that are due, and of those that must run before them.
    fn run(&mut self, is_due: impl Fn(&Set) -> bool) {
        let mut due: Vec<Set> = Vec::new();
        for position in (0..self.waiting.len()).rev() {
            let set = &self.waiting[position];
            let precedes =
                |later: &Set| later.level > set.level && later.footprint.conflicts(&set.footprint);
            if is_due(set) || due.iter().any(precedes) {
                due.push(self.waiting.remove(position));
            }
        }
        self.done.extend(due.into_iter().rev().map(Set::into_entry));
    }
}

impl Set {
    fn into_entry(mut self) -> Entry {
        if self.members.len() == 1 {
            return self.members.remove(0);
        }
        let source = self.members[0].0.source;
        let (steps, origins): (Vec<Step>, Vec<_>) = self.members.into_iter().unzip();
        let actions = steps.into_iter().map(|step| step.action);
        let places = |action| match action {
            Action::Kernel { places, .. } => places,
            _ => unreachable!("only kernels have a kernel's form"),
        };
        let action = match self.form {
            Form::Kernel(kernel) => Action::Twins { kernel, places: actions.map(places).collect() },
            Form::Product(_) => Action::Abreast(actions.collect()),
        };
        (Step::new(action, source), origins.concat())
    }
}
