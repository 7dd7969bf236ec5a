//! The reference that tests compare every back end with.
//!
//! It evaluates a graph node by node, straight from each op's definition, and uses none of the
//! compiler. An f32 node is held in f64 until it is stored; a narrower one is rounded at once.

mod array;
mod attention;
mod convolution;
mod decoding;
mod delta;
mod formulas;
mod grouped;
mod primitives;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use self::array::Array;
use crate::backend::{Bindings, Buffer, DeviceInfo, Download, IndexFault, MemoryUse, Program};
use crate::dry::{Ledger, Reservation};
use crate::graph::Op;
use crate::{Backend, Error, Graph, Plan, Result};

const MEMORY_BYTES: usize = 2_000_000_000;

/// Opens an oracle.
pub fn open() -> Box<dyn Backend> {
    let info = DeviceInfo {
        id: "oracle".into(),
        other_ids: Vec::new(),
        name: "the reference evaluator".into(),
        backend: "oracle",
        vendor: None,
        kind: "cpu",
        memory_bytes: Some(MEMORY_BYTES),
        fast_bf16: false,
        compute_capability: None,
    };
    Box::new(Oracle { info, ledger: Ledger::new(MEMORY_BYTES), fault: Arc::default() })
}

struct Oracle {
    info: DeviceInfo,
    ledger: Arc<Ledger>,
    fault: Arc<Mutex<Option<IndexFault>>>,
}

struct Memory {
    bytes: Mutex<Vec<u8>>,
    _reservation: Reservation,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn bytes_of(buffer: &Buffer) -> MutexGuard<'_, Vec<u8>> {
    lock(&buffer.downcast_ref::<Memory>().expect("the buffer is the oracle's").bytes)
}

impl Backend for Oracle {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory(&self) -> MemoryUse {
        self.ledger.memory()
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let _reservation = self.ledger.reserve(bytes)?;
        // All ones are NaN in every float type, so a read of unwritten memory shows.
        Ok(Arc::new(Memory { bytes: Mutex::new(vec![0xff; bytes]), _reservation }))
    }

    fn upload(&self, buffer: &Buffer, offset: usize, data: &[u8]) -> Result<()> {
        bytes_of(buffer)[offset..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn download(&self, buffer: &Buffer, bytes: usize) -> Result<Box<dyn Download>> {
        Ok(Box::new((bytes_of(buffer)[..bytes].to_vec(), *lock(&self.fault))))
    }

    fn clear_fault(&self) -> Result<()> {
        *lock(&self.fault) = None;
        Ok(())
    }

    fn plan(&self, _: &Graph) -> Result<Plan> {
        Ok(Plan::default())
    }

    fn prepare(&self, graph: &Graph, plan: Plan) -> Result<Box<dyn Program>> {
        let largest = graph.nodes.iter().map(|node| node.numel() * size_of::<f64>()).max();
        if let Some(requested) = largest
            && requested > MEMORY_BYTES
        {
            return Err(Error::OutOfMemory { requested, free: None });
        }
        if graph.nodes.iter().any(|node| matches!(node.op, Op::Collective(_))) {
            return Err(Error::Unsupported("the oracle has no other ranks".into()));
        }
        let (graph, fault) = (graph.clone(), self.fault.clone());
        Ok(Box::new(Evaluator { graph, plan, fault }))
    }
}

struct Evaluator {
    graph: Graph,
    plan: Plan,
    fault: Arc<Mutex<Option<IndexFault>>>,
}

impl Program for Evaluator {
    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn run(&mut self, bindings: &Bindings<'_>) -> Result<()> {
        let results = self.evaluate(bindings);
        let outputs = self.graph.outputs.iter().copied().zip(bindings.outputs);
        let writes = self.graph.writes.iter().map(|w| (w.value, &bindings.inputs[w.input]));
        for (node, buffer) in outputs.chain(writes) {
            let bytes = results[node][0].encode(self.graph.nodes[node].dtype);
            bytes_of(buffer)[..bytes.len()].copy_from_slice(&bytes);
        }
        Ok(())
    }
}

impl Evaluator {
    /// The results of each node. One that nothing will read again is dropped on the way.
    fn evaluate(&self, bindings: &Bindings<'_>) -> Vec<Vec<Array>> {
        let nodes = &self.graph.nodes;
        let mut uses = vec![0usize; nodes.len()];
        let args = nodes.iter().flat_map(|node| node.args.iter().copied());
        for used in args.chain(self.graph.results()) {
            uses[used] += 1;
        }
        let mut fault = lock(&self.fault);
        let mut results: Vec<Vec<Array>> = Vec::with_capacity(nodes.len());
        for node in nodes {
            let args: Vec<&Array> = node.args.iter().map(|&arg| &results[arg][0]).collect();
            let mut own = match node.op {
                Op::Input(input) => vec![Array::decode(&bytes_of(&bindings.inputs[input]), node)],
                Op::Scalar(slot) => vec![Array::decode(&bindings.scalars[slot], node)],
                Op::Part(part) => {
                    vec![results[node.args[0]][part].take(&node.shape, 0..node.numel())]
                }
                Op::Attention(options) => attention::forward(options, &args),
                Op::AttentionGrad(options) => attention::backward(options, &args),
                Op::PagedAttention(ref op) => vec![decoding::attend(op, &args, &mut fault)],
                Op::PackedProduct(ref op) => vec![decoding::multiply(op, &args)],
                Op::GroupedProduct(ref op) => vec![grouped::multiply(op, &args)],
                Op::GroupedOuter(ref op) => vec![grouped::outer(op, &args)],
                Op::DeltaRule(ref op) => vec![delta::forward(op, &args)],
                Op::DeltaRuleGrad(ref op) => delta::backward(&op.0, &args),
                Op::DeltaSteps(ref op) => delta::steps(op, &args),
                Op::Convolution(result, ref window) => {
                    vec![convolution::convolve(result, window, &node.shape, &args)]
                }
                Op::Pool(kind, ref window) => convolution::pool(kind, window, &node.shape, &args),
                Op::Composite(formula) => {
                    vec![formulas::evaluate(formula, node, &args, &mut fault)]
                }
                _ => vec![primitives::evaluate(node, &args, &mut fault)],
            };
            own[0].round_to(node.dtype);
            results.push(own);
            for &arg in &node.args {
                uses[arg] -= 1;
                if uses[arg] == 0 {
                    results[arg].clear();
                }
            }
        }
        results
    }
}

/// `index` if it is below `limit`. Otherwise 0, and the fault is kept unless there is an earlier one.
fn checked(index: i64, limit: usize, fault: &mut Option<IndexFault>) -> usize {
    match usize::try_from(index) {
        Ok(index) if index < limit => index,
        _ => {
            fault.get_or_insert(IndexFault { index, limit });
            0
        }
    }
}
