//! The compiler's passes. [`compile`] runs them in order, on three forms of a step:
//!
//! | Form | What it is | The passes that take it |
//! |---|---|---|
//! | [`Graph`] | Nodes with shapes, as they were recorded | `expand` to `lower` |
//! | [`flow::Flow`] | Flat values that read each other through layouts | `rebuild` to `emit` |
//! | [`emit::Entry`] | Launches with addresses | `chunk` to `arena` |
//!
//! In the last form, `Region::Arena(i)` stands for the temporary `i` until `arena` has placed it.

mod arena;
mod channels_last;
mod chunk;
mod collectives;
mod emit;
mod epilogue;
mod expand;
mod flow;
mod footprint;
mod fp8;
mod fuse;
mod hoist;
mod inline;
pub mod lanes;
mod loss;
mod lower;
mod masks;
mod offload;
mod operands;
mod rebuild;
mod repeat;
mod schedule;
mod second_pass;
mod siblings;
mod storage;
mod twins;
mod verify;

pub use self::offload::smallest_offloaded;
use crate::{Graph, Plan, Result, Target};

/// Compiles `graph` for `target`.
pub fn compile(graph: &Graph, target: &dyn Target) -> Result<Plan> {
    let (limits, recorded) = (target.limits(), graph);
    let memory_bytes = graph.economy.memory_bytes.or(target.memory_bytes());
    let largest_product = chunk::largest_product(memory_bytes);
    let (mut expanded, fallbacks) = expand::expand(graph, target);
    channels_last::float_permutations(&mut expanded, graph);
    collectives::arrange(&mut expanded);
    siblings::merge(&mut expanded);
    let graph = hoist::into_backward(expanded);

    let flow = lower::lower(&graph, &limits, largest_product).pruned();
    let flow = rebuild::rebuild_in_backward(flow, memory_bytes);
    let flow = masks::read_off_results(flow);
    verify::flow(&flow);
    let mut flow = inline::recompute_cheap_maps(&flow).pruned();
    inline::push_views_into_maps(&mut flow);
    verify::flow(&flow);

    let mut groups = fuse::fuse(&flow, &limits);
    if let Some(repeated) = second_pass::repeat_maps(&flow, &groups) {
        flow = repeated;
        groups = fuse::fuse(&flow, &limits);
    }
    let order = schedule::schedule(&mut flow, &groups);
    let storage = storage::Storage::assign(&flow, &groups, &limits);
    let (mut entries, state_copies) = emit::steps(&flow, &groups, &order, &storage);
    let mut temporaries = storage.into_temporaries();
    let mut kept_whole =
        chunk::split_huge_products(&mut entries, &mut temporaries, largest_product);
    if graph.economy.memory_bytes.is_some() {
        // Beside so little memory, an ordinary layer's product counts as huge.
        kept_whole.clear();
    }
    let guess_bytes = fp8::narrow_factors(&mut entries, &mut temporaries, recorded, target);
    loss::fuse(&mut entries, &mut temporaries, target);
    epilogue::attach(&mut entries, &mut temporaries, target);
    let on_host = (0..graph.inputs.len()).filter(|&input| graph.inputs[input].on_host);
    let mut entries = twins::gather(entries, &temporaries, &on_host.collect(), target);
    let host_bytes =
        offload::insert_copies(&mut entries, &mut temporaries, recorded, memory_bytes.unwrap_or(0));
    let (mut steps, origins) = entries.into_iter().unzip();
    let (arena, temporaries) = arena::place(&mut steps, temporaries, target)?;

    let plan = Plan {
        steps,
        inputs: graph.inputs.clone(),
        outputs: graph.outputs.iter().map(|&id| graph.nodes[id].bytes()).collect(),
        arenas: if arena == 0 { Vec::new() } else { vec![arena] },
        host_bytes,
        guess_bytes,
        scalars: graph.scalars,
        state_copies,
        fallbacks,
        kept_whole,
        origins,
        temporaries,
    };
    verify::plan(&plan);
    Ok(plan)
}
