//! Turns the unevaluated nodes behind some tensors into a graph.

use std::sync::Arc;

use rushlight_ir::Literal;
use rushlight_ir::backend::Buffer;
use rushlight_ir::graph::{self, Graph, Input, NodeId, Op, Write};
use rushlight_ir::plan::SCALAR_SLOT_BYTES;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::node::{Data, Kind, Tracking};
use crate::Tensor;
use crate::variable::PendingWrite;

/// A graph, with the tensors that its slots stand for.
#[derive(Default)]
pub(super) struct Capture {
    pub graph: Graph,
    pub inputs: Vec<Binding>,
    pub scalars: Vec<[u8; SCALAR_SLOT_BYTES]>,
    /// The tensor that each output of the graph becomes the data of.
    pub outputs: Vec<Tensor>,
}

pub(super) enum Binding {
    Tensor(Tensor),
    /// A variable whose old value nothing reads.
    Overwritten(Buffer),
}

struct Entry {
    tensor: Tensor,
    data: Option<Data>,
    /// `None` for a leaf, and for a node that has the value of its argument.
    op: Option<Op>,
    args: SmallVec<[usize; 3]>,
    tracking: Tracking,
    /// The references that this walk and the flush account for. Any more belong to someone else.
    known_references: usize,
    role: Role,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Inner,
    Root,
    OldVersion,
    NewVersion,
}

/// The nodes that a flush reaches.
#[derive(Default)]
pub(super) struct Walk {
    entries: Vec<Entry>,
    positions: FxHashMap<u64, usize>,
}

impl Walk {
    pub fn new(roots: &[&Tensor], writes: &[PendingWrite]) -> Walk {
        let mut walk = Walk::default();
        for root in roots {
            let position = walk.reach(root);
            walk.entries[position].role = Role::Root;
        }
        for write in writes {
            let position = walk.reach(&write.new);
            walk.entries[position].role = Role::NewVersion;
            // The variable and the write each hold the old version once.
            if Arc::strong_count(&write.old.0) > 2 {
                let position = walk.reach(&write.old);
                walk.entries[position].role = Role::OldVersion;
                walk.entries[position].known_references += 2;
            }
        }
        let mut next = 0;
        while next < walk.entries.len() {
            walk.visit(next);
            next += 1;
        }
        walk
    }

    fn reach(&mut self, tensor: &Tensor) -> usize {
        *self.positions.entry(tensor.0.serial).or_insert_with(|| {
            self.entries.push(Entry {
                tensor: tensor.clone(),
                data: None,
                op: None,
                args: SmallVec::new(),
                tracking: Tracking::Untracked,
                known_references: 1,
                role: Role::Inner,
            });
            self.entries.len() - 1
        })
    }

    fn visit(&mut self, position: usize) {
        let tensor = self.entries[position].tensor.clone();
        let state = tensor.0.state();
        self.entries[position].data = state.data.clone();
        self.entries[position].tracking = state.tracking;
        let (None | Some(Data::Reserved(_)), Some(recipe)) = (&state.data, &state.recipe) else {
            return;
        };
        if let Kind::Op(op) = &recipe.kind {
            self.entries[position].op = Some(op.clone());
        }
        for arg in &recipe.args {
            let arg = self.reach(arg);
            self.entries[arg].known_references += 1;
            self.entries[position].args.push(arg);
        }
    }

    /// The variables that the walk met whose first value has not been computed yet.
    pub fn uninitialized(&self) -> Vec<Tensor> {
        let reserved = self.entries.iter().filter(|e| matches!(e.data, Some(Data::Reserved(_))));
        reserved.map(|entry| entry.tensor.clone()).collect()
    }

    pub fn capture(mut self, writes: &[PendingWrite]) -> Capture {
        let mut order: Vec<usize> = (0..self.entries.len()).collect();
        order.sort_unstable_by_key(|&position| self.entries[position].tensor.0.serial);
        self.spread_spent(&order);
        let outputs = self.outputs(&order);

        let mut emitter = Emitter {
            entries: &self.entries,
            ids: vec![None; self.entries.len()],
            capture: Capture::default(),
        };
        // Leaves are numbered by first use: when they were made differs from step to step.
        for &position in order.iter().filter(|&&position| !self.entries[position].is_leaf()) {
            emitter.emit(position);
        }
        let mut outputs: Vec<_> = outputs.into_iter().map(|p| (emitter.emit(p), p)).collect();
        outputs.sort_by_key(|&(id, _)| id);
        for (id, position) in outputs {
            emitter.capture.graph.outputs.push(id);
            emitter.capture.outputs.push(self.entries[position].tensor.clone());
        }
        for write in writes {
            let value = emitter.emit(self.positions[&write.new.0.serial]);
            let input = match self.positions.get(&write.old.0.serial) {
                Some(&old) => emitter.input_of(old),
                None => {
                    let input = Input { bytes: write.old.0.bytes(), is_variable: true };
                    emitter.bind(input, Binding::Overwritten(write.buffer.clone()))
                }
            };
            emitter.capture.graph.writes.push(Write { input, value });
        }
        emitter.capture.graph.scalars = emitter.capture.scalars.len();
        emitter.capture
    }

    /// No backward pass can cross a spent node, so whatever follows one need not keep its recipe.
    fn spread_spent(&mut self, order: &[usize]) {
        for &position in order {
            let entry = &self.entries[position];
            let follows_spent =
                entry.args.iter().any(|&a| self.entries[a].tracking == Tracking::Spent);
            if entry.tracking == Tracking::Tracked && follows_spent {
                entry.tensor.0.spend();
                self.entries[position].tracking = Tracking::Spent;
            }
        }
    }

    /// The nodes that need a buffer of their own: those that someone still holds, and the old
    /// versions of variables that something could still read after the flush.
    fn outputs(&self, order: &[usize]) -> Vec<usize> {
        let mut held = vec![false; self.entries.len()];
        let mut outlives = held.clone();
        let mut outputs = Vec::new();
        for &position in order.iter().rev() {
            let entry = &self.entries[position];
            let is_held =
                held[position] || Arc::strong_count(&entry.tensor.0) > entry.known_references;
            let is_output = match entry.role {
                Role::NewVersion => continue,
                Role::OldVersion => is_held || outlives[position],
                Role::Root => !matches!(entry.data, Some(Data::Stored(_))),
                Role::Inner => is_held && entry.is_worth_storing(),
            };
            if is_output {
                outputs.push(position);
            }
            let keeps_recipe = !is_output || entry.tracking == Tracking::Tracked;
            for &arg in &entry.args {
                held[arg] |= is_held && !is_output;
                outlives[arg] |= (is_held || outlives[position]) && keeps_recipe;
            }
        }
        outputs.reverse();
        outputs
    }
}

impl Entry {
    fn is_leaf(&self) -> bool {
        self.args.is_empty()
    }

    fn is_worth_storing(&self) -> bool {
        !matches!(self.op, None | Some(Op::Const(_) | Op::Attention(_) | Op::AttentionGrad(_)))
    }
}

struct Emitter<'a> {
    entries: &'a [Entry],
    ids: Vec<Option<NodeId>>,
    capture: Capture,
}

impl Emitter<'_> {
    /// Recurses one level at most: all arguments but leaves have been emitted already.
    fn emit(&mut self, position: usize) -> NodeId {
        if let Some(id) = self.ids[position] {
            return id;
        }
        let entry = &self.entries[position];
        let node = &entry.tensor.0;
        let args: SmallVec<_> = entry.args.iter().map(|&arg| self.emit(arg)).collect();
        let op = match (&entry.op, &entry.data) {
            (Some(op), _) => op.clone(),
            (None, _) if !args.is_empty() => return *self.ids[position].insert(args[0]),
            (None, Some(Data::Scalar(literal))) => {
                self.capture.scalars.push(slot(*literal));
                Op::Scalar(self.capture.scalars.len() - 1)
            }
            (None, data) => {
                let is_variable = matches!(data, Some(Data::Stored(stored)) if stored.is_variable);
                let input = Input { bytes: node.bytes(), is_variable };
                Op::Input(self.bind(input, Binding::Tensor(entry.tensor.clone())))
            }
        };
        let (shape, dtype) = (node.shape.clone(), node.dtype.ir());
        self.capture.graph.nodes.push(graph::Node { op, args, shape, dtype, source: node.source });
        *self.ids[position].insert(self.capture.graph.nodes.len() - 1)
    }

    fn input_of(&mut self, position: usize) -> usize {
        let id = self.emit(position);
        match self.capture.graph.nodes[id].op {
            Op::Input(input) => input,
            _ => unreachable!("variables are initialized before a step reads them"),
        }
    }

    fn bind(&mut self, input: Input, binding: Binding) -> usize {
        self.capture.graph.inputs.push(input);
        self.capture.inputs.push(binding);
        self.capture.inputs.len() - 1
    }
}

fn slot(literal: Literal) -> [u8; SCALAR_SLOT_BYTES] {
    match literal {
        Literal::Float(bits) => u128::from(bits).to_le_bytes(),
        Literal::Int(value) => u128::from(value as u64).to_le_bytes(),
    }
}
