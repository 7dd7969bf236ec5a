//! Replaying a program's launches as one CUDA graph.

use std::num::NonZeroUsize;

use cudarc::driver::sys::{self, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL};
use lru::LruCache;
use rushlight_ir::Result;

use crate::driver::{Address, Context, Raw, Stream, call};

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

    /// Queues what `launch` would, which must depend on `key` alone. A capture costs more than the
    /// launches, so it waits until a key comes back.
    pub fn run(
        &mut self,
        key: &[Address],
        stream: &Stream,
        launch: impl Fn(&Stream) -> Result<()>,
    ) -> Result<()> {
        let Some(state) = self.0.get_mut(key) else {
            self.0.put(key.to_vec(), State::SeenOnce);
            return launch(stream);
        };
        if let State::SeenOnce = state {
            let captured = Graph::capture(stream.context, &launch).inspect_err(|error| {
                log::warn!("a step runs without a CUDA graph, which is slower: {error}");
            });
            *state = captured.map_or(State::Uncapturable, State::Captured);
        }
        match state {
            // SAFETY: the graph is live, and touches the memory that `launch` would.
            State::Captured(graph) => unsafe { call!(cuGraphLaunch(graph.raw.0, stream.raw())) },
            _ => launch(stream),
        }
    }

    #[cfg(test)]
    pub fn graphs(&self) -> usize {
        self.0.iter().filter(|(_, state)| matches!(state, State::Captured(_))).count()
    }
}

struct Graph {
    raw: Raw<sys::CUgraphExec_st>,
    context: Context,
}

impl Graph {
    fn capture(context: Context, launch: impl Fn(&Stream) -> Result<()>) -> Result<Graph> {
        // Not the device's stream, on which other threads may free buffers meanwhile.
        let stream = Stream::new(context)?;
        // SAFETY: the capture always ends, and its graph is destroyed once, after its only use.
        unsafe {
            call!(cuStreamBeginCapture_v2(stream.raw(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
            let launched = launch(&stream);
            let Raw(graph) = Raw::new(|out| call!(cuStreamEndCapture(stream.raw(), out)))?;
            let raw = launched
                .and_then(|()| Raw::new(|out| call!(cuGraphInstantiateWithFlags(out, graph, 0))));
            sys::cuGraphDestroy(graph);
            Ok(Graph { raw: raw?, context })
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and the driver lets its queued launches finish.
        self.context.release(|| unsafe { call!(cuGraphExecDestroy(self.raw.0)) });
    }
}
