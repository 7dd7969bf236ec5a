//! Replaying a program's launches as one CUDA graph.

use std::num::NonZeroUsize;

use lru::LruCache;
use rushlight_ir::Result;

use crate::driver::{Address, Context, Stream};
use crate::graph::Graph;

/// How many sets of addresses a program remembers, with or without a graph.
pub(crate) const KEPT_KEYS: NonZeroUsize = NonZeroUsize::new(8).unwrap();

enum State {
    SeenOnce,
    Captured(Graph),
    Uncapturable,
}

/// A program's graphs, by the addresses that they were captured with.
pub(crate) struct Replays(LruCache<Vec<Address>, State>);

impl Replays {
    pub fn new() -> Replays {
        Replays(LruCache::new(KEPT_KEYS))
    }

    /// Makes the graph of `launch` before `key` has been seen. If that fails, its runs go as usual.
    pub fn capture_ahead(
        &mut self,
        key: &[Address],
        context: Context,
        launch: impl Fn(&Stream) -> Result<()>,
    ) {
        if matches!(self.0.peek(key), Some(State::Captured(_))) {
            return;
        }
        match Graph::capture(context, launch) {
            Ok(graph) => drop(self.0.put(key.to_vec(), State::Captured(graph))),
            Err(error) => log::debug!("a step's CUDA graph waits for its second run: {error}"),
        }
    }

    /// Queues what `launch` would, or the graph of `capture`, which does the same. Both must depend on
    /// `key` alone. A capture costs more than the launches, so it waits until a key comes back.
    pub fn run(
        &mut self,
        key: &[Address],
        stream: &Stream,
        launch: impl Fn(&Stream) -> Result<()>,
        capture: impl Fn(&Stream) -> Result<()>,
    ) -> Result<()> {
        let Some(state) = self.0.get_mut(key) else {
            self.0.put(key.to_vec(), State::SeenOnce);
            return launch(stream);
        };
        if let State::SeenOnce = state {
            let captured = Graph::capture(stream.context, capture).inspect_err(|error| {
                log::warn!("a step runs without a CUDA graph, which is slower: {error}");
            });
            *state = captured.map_or(State::Uncapturable, State::Captured);
        }
        match state {
            // SAFETY: the graph touches the memory that `launch` would.
            State::Captured(graph) => unsafe { graph.launch(stream) },
            _ => launch(stream),
        }
    }

    #[cfg(test)]
    pub fn graphs(&self) -> usize {
        self.0.iter().filter(|(_, state)| matches!(state, State::Captured(_))).count()
    }
}
