//! Turns the unevaluated nodes behind some tensors into a graph.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rushlight_ir::Literal;
use rushlight_ir::backend::Buffer;
use rushlight_ir::convolution::Pooling;
use rushlight_ir::graph::{self, Graph, Input, NodeId, Op, Write};
use rushlight_ir::layout::shape_of;
use rushlight_ir::plan::SCALAR_SLOT_BYTES;
use smallvec::SmallVec;

use super::node::{Data, Kind, Tracking};
use super::party::Party;
use crate::Tensor;
use crate::variable::PendingWrite;

/// About what a training step records for each variable that it assigns.
const NODES_PER_WRITE: usize = 12;

/// A graph, with the tensors that its slots stand for.
#[derive(Default)]
pub(super) struct Capture {
    pub graph: Graph,
    pub inputs: Vec<Binding>,
    pub scalars: Vec<[u8; SCALAR_SLOT_BYTES]>,
    /// The tensor that each output of the graph becomes the data of.
    pub outputs: Vec<Tensor>,
    /// Present if the graph has collectives.
    pub party: Option<Party>,
}

pub(super) enum Binding {
    Tensor(Tensor),
    /// A variable whose old value nothing reads.
    Overwritten(Buffer),
}

struct Entry {
    tensor: Tensor,
    /// Its part of [`Walk::args`], which is empty for a leaf.
    args: Range<usize>,
    /// The references that this walk and the flush account for. Any more belong to someone else.
    known_references: usize,
    tracking: Tracking,
    role: Role,
    form: Form,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Inner,
    Root,
    OldVersion,
    NewVersion,
}

/// What a node is, as far as choosing outputs goes.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Stored,
    /// A variable's first value.
    Reserved,
    /// Host data, a constant, a repeat, or an op whose parts hold its results. If it is held, its
    /// arguments are stored in its place.
    NotWorthStoring,
    /// Another name of its first argument, which is stored in its place.
    Alias,
    Computed,
}

/// The nodes that a flush reaches. It lives under the engine's lock, so their recipes stay put.
pub(super) struct Walk {
    entries: Vec<Entry>,
    /// The positions of the entries' arguments, end to end.
    args: Vec<usize>,
}

impl Walk {
    pub fn new(roots: &[&Tensor], writes: &[PendingWrite]) -> Walk {
        let room = writes.len() * NODES_PER_WRITE;
        let mut walk =
            Walk { entries: Vec::with_capacity(room), args: Vec::with_capacity(2 * room) };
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

    /// A node remembers its position, but that may be the one that it had in an earlier walk.
    fn position(&self, tensor: &Tensor) -> Option<usize> {
        let position = tensor.0.walk_position.load(Relaxed);
        let entry = self.entries.get(position)?;
        Arc::ptr_eq(&entry.tensor.0, &tensor.0).then_some(position)
    }

    fn reach(&mut self, tensor: &Tensor) -> usize {
        self.position(tensor).unwrap_or_else(|| {
            tensor.0.walk_position.store(self.entries.len(), Relaxed);
            self.entries.push(Entry {
                tensor: tensor.clone(),
                args: 0..0,
                known_references: 1,
                tracking: Tracking::Untracked,
                role: Role::Inner,
                form: Form::Computed,
            });
            self.entries.len() - 1
        })
    }

    fn visit(&mut self, position: usize) {
        let tensor = self.entries[position].tensor.clone();
        let state = tensor.0.state();
        let (recipe, first_arg) = (state.pending_recipe(), self.args.len());
        for arg in recipe.iter().flat_map(|recipe| &recipe.args) {
            let arg = self.reach(arg);
            self.entries[arg].known_references += 1;
            self.args.push(arg);
        }
        let entry = &mut self.entries[position];
        entry.args = first_arg..self.args.len();
        entry.tracking = state.tracking;
        entry.form = match (&state.data, recipe.map(|recipe| &recipe.kind)) {
            (Some(Data::Stored(_)), _) => Form::Stored,
            (Some(Data::Reserved(_)), _) => Form::Reserved,
            (_, Some(Kind::Op(Op::Const(_) | Op::Broadcast))) => Form::NotWorthStoring,
            (_, Some(Kind::Op(op))) if has_parts(op) => Form::NotWorthStoring,
            (_, Some(Kind::Op(_) | Kind::Collective(_))) => Form::Computed,
            (_, Some(_)) => Form::Alias,
            (_, None) => Form::NotWorthStoring,
        };
    }

    fn args_of(&self, entry: &Entry) -> &[usize] {
        &self.args[entry.args.clone()]
    }

    /// The variables that the walk met whose first value has not been computed yet.
    pub fn uninitialized(&self) -> Vec<Tensor> {
        let reserved = self.entries.iter().filter(|entry| entry.form == Form::Reserved);
        reserved.map(|entry| entry.tensor.clone()).collect()
    }

    pub fn capture(mut self, writes: &[PendingWrite]) -> Capture {
        let order = self.order();
        self.spread_spent(&order);
        let outputs = self.outputs(&order);

        let mut emitter =
            Emitter { walk: &self, ids: vec![None; order.len()], capture: Capture::default() };
        emitter.capture.graph.nodes.reserve(order.len());
        // Leaves are numbered by first use: when they were made differs from step to step.
        for &position in order.iter().filter(|&&position| !self.entries[position].args.is_empty()) {
            emitter.emit(position);
        }
        let mut outputs: Vec<_> = outputs.into_iter().map(|p| (emitter.id_of(p), p)).collect();
        outputs.sort_by_key(|&(id, _)| id);
        for (id, position) in outputs {
            emitter.capture.graph.outputs.push(id);
            emitter.capture.outputs.push(self.entries[position].tensor.clone());
        }
        for write in writes {
            let value = emitter.id_of(self.position(&write.new).expect("the walk began here"));
            let input = match self.position(&write.old) {
                Some(old) => emitter.input_of(old),
                None => {
                    let input =
                        Input { bytes: write.old.0.bytes(), is_variable: true, on_host: false };
                    emitter.bind(input, Binding::Overwritten(write.buffer.clone()))
                }
            };
            emitter.capture.graph.writes.push(Write { input, value });
        }
        emitter.capture.graph.scalars = emitter.capture.scalars.len();
        emitter.capture
    }

    /// The positions of the leaves, and then those of the other nodes as they were recorded.
    fn order(&self) -> Vec<usize> {
        let (mut order, mut inner) = (Vec::with_capacity(self.entries.len()), Vec::new());
        for (position, entry) in self.entries.iter().enumerate() {
            if entry.args.is_empty() {
                order.push(position);
            } else {
                inner.push((entry.tensor.0.serial, position));
            }
        }
        let serials = || inner.iter().map(|&(serial, _)| serial);
        let (first, last) = (serials().min().unwrap_or(0), serials().max().unwrap_or(0));
        // One step's serials have few gaps, and placing them is much quicker than sorting.
        if last - first < 8 * inner.len() as u64 {
            let mut places = vec![usize::MAX; (last - first) as usize + 1];
            inner.iter().for_each(|&(serial, at)| places[(serial - first) as usize] = at);
            order.extend(places.into_iter().filter(|&position| position != usize::MAX));
        } else {
            inner.sort_unstable();
            order.extend(inner.into_iter().map(|(_, position)| position));
        }
        order
    }

    /// No backward pass can cross a spent node, so whatever follows one need not keep its recipe.
    fn spread_spent(&mut self, order: &[usize]) {
        for &position in order {
            let entry = &self.entries[position];
            let follows_spent =
                self.args_of(entry).iter().any(|&a| self.entries[a].tracking == Tracking::Spent);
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
                Role::Root => entry.form != Form::Stored,
                Role::Inner => is_held && entry.form == Form::Computed,
            };
            if is_output {
                outputs.push(position);
            }
            let keeps_recipe = !is_output || entry.tracking == Tracking::Tracked;
            for (number, &arg) in self.args_of(entry).iter().enumerate() {
                held[arg] |= is_held && !is_output && (entry.form != Form::Alias || number == 0);
                outlives[arg] |= (is_held || outlives[position]) && keeps_recipe;
            }
        }
        outputs.reverse();
        outputs
    }
}

struct Emitter<'a> {
    walk: &'a Walk,
    ids: Vec<Option<NodeId>>,
    capture: Capture,
}

impl Emitter<'_> {
    fn id_of(&mut self, position: usize) -> NodeId {
        self.ids[position].unwrap_or_else(|| self.emit(position))
    }

    /// Recurses one level at most: all arguments but leaves have been emitted already.
    fn emit(&mut self, position: usize) -> NodeId {
        let (walk, mut args) = (self.walk, SmallVec::new());
        let entry = &walk.entries[position];
        walk.args_of(entry).iter().for_each(|&arg| args.push(self.id_of(arg)));
        let node = &entry.tensor.0;
        let state = node.state();
        let op = match (state.pending_recipe().map(|recipe| &recipe.kind), &state.data) {
            (Some(Kind::Op(op)), _) => op.clone(),
            (Some(Kind::Collective(meeting)), _) => {
                self.capture.party.get_or_insert_with(|| Party::of(meeting)).add(meeting);
                Op::Collective(meeting.op)
            }
            (Some(_), _) => return *self.ids[position].insert(args[0]),
            (None, Some(Data::Scalar(literal))) => {
                self.capture.scalars.push(slot(*literal));
                Op::Scalar(self.capture.scalars.len() - 1)
            }
            (None, data) => {
                let is_variable = matches!(data, Some(Data::Stored(stored)) if stored.is_variable);
                let input = Input { bytes: node.bytes(), is_variable, on_host: false };
                Op::Input(self.bind(input, Binding::Tensor(entry.tensor.clone())))
            }
        };
        let (shape, dtype) = (shape_of(&node.shape), node.dtype.ir());
        self.capture.graph.nodes.push(graph::Node { op, args, shape, dtype, source: node.source });
        *self.ids[position].insert(self.capture.graph.nodes.len() - 1)
    }

    fn input_of(&mut self, position: usize) -> usize {
        let id = self.id_of(position);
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

/// Whether the results of `op` are read as its parts. One buffer in its place could not hold them.
fn has_parts(op: &Op) -> bool {
    matches!(
        op,
        Op::Attention(_)
            | Op::AttentionGrad(_)
            | Op::DeltaRuleGrad(_)
            | Op::DeltaSteps(_)
            | Op::Custom(_)
            | Op::Pool(Pooling::Max, _)
    )
}

fn slot(literal: Literal) -> [u8; SCALAR_SLOT_BYTES] {
    match literal {
        Literal::Float(bits) => u128::from(bits).to_le_bytes(),
        Literal::Int(value) => u128::from(value as u64).to_le_bytes(),
    }
}
