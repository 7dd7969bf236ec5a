//! Plans that were made before their steps are first recorded on the device.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use rushlight_ir::backend::Program;
use rushlight_ir::{self as ir, Backend, Graph, Plan};

type Prepared = ir::Result<Box<dyn Program>>;

enum Progress {
    Planned(Box<Plan>),
    Preparing(JoinHandle<Prepared>),
}

/// Plans that were handed over together, and that no step has asked for yet.
#[derive(Default)]
pub(crate) struct Ahead {
    waiting: Vec<(Arc<Graph>, Progress)>,
    /// The most scratch memory that any of them needs, on the device and on the host.
    pub scratch: (usize, usize),
}

impl Ahead {
    pub fn start(plans: Vec<(Graph, Plan)>, backend: &Arc<dyn Backend>) -> Ahead {
        let mut ahead = Ahead::default();
        for (graph, plan) in plans {
            let (arena, host) = ahead.scratch;
            ahead.scratch = (arena.max(plan.arenas.iter().sum()), host.max(plan.host_bytes));
            let graph = Arc::new(graph);
            if !backend.prepares_concurrently() {
                ahead.waiting.push((graph, Progress::Planned(Box::new(plan))));
                continue;
            }
            let (backend, own_graph) = (backend.clone(), graph.clone());
            let builder = thread::Builder::new().name("rushlight-compile".into());
            // Without a thread, the step compiles when it comes.
            if let Ok(thread) = builder.spawn(move || backend.prepare(&own_graph, plan)) {
                ahead.waiting.push((graph, Progress::Preparing(thread)));
            }
        }
        ahead
    }

    /// The program of `graph`, if that is one of these. It waits until that is ready.
    pub fn take(&mut self, graph: &Graph, backend: &dyn Backend) -> Option<Prepared> {
        let found = self.waiting.iter().position(|(waiting, _)| **waiting == *graph)?;
        Some(match self.waiting.swap_remove(found).1 {
            Progress::Planned(plan) => backend.prepare(graph, *plan),
            Progress::Preparing(thread) => {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            }
        })
    }

    #[cfg(feature = "testing")]
    pub fn unclaimed(&self) -> usize {
        self.waiting.len()
    }
}

impl Drop for Ahead {
    /// A process must not end while a thread is inside a vendor's compiler.
    fn drop(&mut self) {
        for (_, progress) in self.waiting.drain(..) {
            if let Progress::Preparing(thread) = progress {
                drop(thread.join());
            }
        }
    }
}
