//! The bounded cache of compiled steps, and the warning for code that keeps missing it.

use std::panic::Location;

use rushlight_ir::backend::Program;
use rushlight_ir::graph::Node;
use rushlight_ir::{self as ir, Backend, Graph};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Ahead;

const FP8_UNUSED: &str =
    "a step stays in bf16, since this device has no fp8 or no matmul is large enough to gain";
const CAPACITY: usize = 128;

/// More plans than one line needs for the shapes of a model's weights or a few length buckets.
const MISSES_BEFORE_WARNING: usize = 64;

#[derive(Default)]
pub(crate) struct PlanCache {
    /// The most recently used is last.
    entries: Vec<Entry>,
    /// By the line that recorded a graph's last node; a program has only so many lines.
    misses_by_line: FxHashMap<&'static Location<'static>, usize>,
    reported_fallbacks: FxHashSet<String>,
    pub ahead: Ahead,
    pub forgoes_tuning: bool,
    pub hits: u64,
    pub misses: u64,
}

struct Entry {
    /// The count of misses when it was compiled.
    number: u64,
    graph: Graph,
    program: Box<dyn Program>,
    came_ahead: bool,
}

impl PlanCache {
    /// Takes the program for `graph` to the end of the cache, compiling it if need be.
    pub fn select(&mut self, graph: Graph, backend: &dyn Backend) -> ir::Result<()> {
        // Hashing would read the whole graph; comparing stops at the first node that differs.
        if self.hit(|entry| entry.graph == graph) {
            return Ok(());
        }
        self.misses += 1;
        self.warn_of_repeated_misses(&graph);
        let handed_over = self.ahead.take(&graph, backend);
        let came_ahead = handed_over.is_some();
        let mut program =
            handed_over.unwrap_or_else(|| backend.prepare(&graph, backend.plan(&graph)?))?;
        if self.forgoes_tuning {
            program.forgo_tuning();
        }
        let fallbacks = program.plan().fallbacks.iter().map(|reason| (reason, log::Level::Info));
        let kept_whole = program.plan().kept_whole.first().map(|reason| (reason, log::Level::Warn));
        for (reason, level) in fallbacks.chain(kept_whole) {
            if self.reported_fallbacks.len() < CAPACITY
                && self.reported_fallbacks.insert(reason.clone())
            {
                log::log!(level, "{}: {reason}", backend.info().id);
            }
        }
        if program.plan().leaves_fp8_unused() && self.reported_fallbacks.insert(FP8_UNUSED.into()) {
            log::warn!("{}: {FP8_UNUSED}", backend.info().id);
        }
        if self.entries.len() == CAPACITY {
            self.entries.remove(0);
        }
        self.entries.push(Entry { number: self.misses, graph, program, came_ahead });
        Ok(())
    }

    /// Selects the program that had this number, if it is still there.
    pub fn select_again(&mut self, number: u64) -> bool {
        self.hit(|entry| entry.number == number)
    }

    fn hit(&mut self, is_wanted: impl Fn(&Entry) -> bool) -> bool {
        let Some(found) = self.entries.iter().rposition(is_wanted) else { return false };
        self.entries[found..].rotate_left(1);
        self.hits += 1;
        true
    }

    pub fn selected(&mut self) -> &mut dyn Program {
        self.entries.last_mut().expect("a program has been selected").program.as_mut()
    }

    /// The most scratch memory of the plans that were handed over with the selected one.
    pub fn scratch_of_companions(&self) -> (usize, usize) {
        let came_ahead = self.entries.last().is_some_and(|entry| entry.came_ahead);
        if came_ahead { self.ahead.scratch } else { (0, 0) }
    }

    /// The selected program, after a number that no other has and its graph.
    pub fn selected_entry(&self) -> (u64, &Graph, &dyn Program) {
        let entry = self.entries.last().expect("a program has been selected");
        (entry.number, &entry.graph, entry.program.as_ref())
    }

    fn warn_of_repeated_misses(&mut self, graph: &Graph) {
        let Some(line) = last_line(graph) else { return };
        let misses = self.misses_by_line.entry(line).or_default();
        *misses += 1;
        if *misses != MISSES_BEFORE_WARNING {
            return;
        }
        if let Some(earlier) = self.entries.iter().rfind(|e| last_line(&e.graph) == Some(line)) {
            log::warn!(
                "the step that ends at {line} has been compiled {misses} times, because {}; \
                 keep shapes and control flow the same from step to step",
                first_difference(&earlier.graph, graph)
            );
        }
    }
}

fn last_line(graph: &Graph) -> Option<&'static Location<'static>> {
    graph.nodes.last().map(|node| node.source.location)
}

fn first_difference(earlier: &Graph, graph: &Graph) -> String {
    let describe = |node: &Node| format!("{:?} {} {:?}", node.op, node.dtype, node.shape);
    let differs = |(position, node): &(usize, &Node)| earlier.nodes.get(*position) != Some(node);
    let Some((position, node)) = graph.nodes.iter().enumerate().find(differs) else {
        return "other tensors are held or assigned when it ends".into();
    };
    let before = earlier.nodes.get(position).map_or("nothing".into(), describe);
    format!("{} now records {} where it recorded {before}", node.source, describe(node))
}
