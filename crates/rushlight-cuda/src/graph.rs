//! CUDA graphs, captured from a stream.

use cudarc::driver::sys::{self, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL};
use rushlight_ir::Result;

use crate::driver::{Context, Raw, Stream, call, status};

/// Work on another thread can spoil a capture, as any wait for the whole GPU does, so one is tried again.
const ATTEMPTS: usize = 4;

/// A graph that is ready to launch.
pub(crate) struct Graph {
    raw: Raw<sys::CUgraphExec_st>,
    context: Context,
}

impl Graph {
    pub fn capture(context: Context, launch: impl Fn(&Stream) -> Result<()>) -> Result<Graph> {
        for _ in 1..ATTEMPTS {
            if let Ok(graph) = Graph::capture_once(context, &launch) {
                return Ok(graph);
            }
        }
        Graph::capture_once(context, &launch)
    }

    fn capture_once(context: Context, launch: impl Fn(&Stream) -> Result<()>) -> Result<Graph> {
        // Not the device's stream, on which other threads may free buffers meanwhile.
        let stream = Stream::new(context)?;
        // SAFETY: the capture always ends, and its graph is destroyed once, after its only use.
        unsafe {
            call!(cuStreamBeginCapture_v2(stream.raw(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
            let launched = launch(&stream);
            let Raw(graph) = Raw::new(|out| call!(cuStreamEndCapture(stream.raw(), out)))?;
            let raw = launched
                .and_then(|()| Raw::new(|out| call!(cuGraphInstantiateWithFlags(out, graph, 0))));
            status!(cuGraphDestroy(graph));
            Ok(Graph { raw: raw?, context })
        }
    }

    /// # Safety
    /// The memory that the captured launches touch must be allocated until the graph has run.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the graph is live, and the caller vouches for the memory.
        unsafe { call!(cuGraphLaunch(self.raw.0, stream.raw())) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and the driver lets its queued launches finish.
        self.context.release(|| unsafe { call!(cuGraphExecDestroy(self.raw.0)) });
    }
}
