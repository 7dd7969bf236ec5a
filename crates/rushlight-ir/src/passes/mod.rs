//! The compiler's passes, in the order in which they run.

mod arena;
mod emit;
mod expand;
mod flow;
mod fuse;
mod inline;
mod lower;
mod operands;
mod schedule;
mod storage;
mod verify;

use crate::{Graph, Plan, Result, Target};

/// Compiles `graph` for `target`.
pub fn compile(graph: &Graph, target: &dyn Target) -> Result<Plan> {
    let limits = target.limits();
    let (graph, fallbacks) = expand::expand(graph, target);

    let flow = lower::lower(&graph, &limits).pruned();
    verify::flow(&flow);
    let mut flow = inline::recompute_cheap_maps(&flow).pruned();
    inline::push_views_into_maps(&mut flow);
    verify::flow(&flow);

    let groups = fuse::fuse(&flow, &limits);
    let order = schedule::schedule(&mut flow, &groups);
    let storage = storage::Storage::assign(&flow, &groups, &limits);
    let (mut steps, origins, state_copies) = emit::steps(&flow, &groups, &order, &storage);
    let (arena, temporaries) = arena::place(&mut steps, storage.into_temporaries(), target)?;

    let output_bytes = |&id: &usize| graph.nodes[id].numel() * graph.nodes[id].dtype.size();
    let plan = Plan {
        steps,
        inputs: graph.inputs.clone(),
        outputs: graph.outputs.iter().map(output_bytes).collect(),
        arenas: if arena == 0 { Vec::new() } else { vec![arena] },
        scalars: graph.scalars,
        state_copies,
        fallbacks,
        origins,
        temporaries,
    };
    verify::plan(&plan);
    Ok(plan)
}
