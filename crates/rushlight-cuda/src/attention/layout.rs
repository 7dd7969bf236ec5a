//! The sizes and strides of attention's vectors, as cuDNN and Hopper's copy engine are told them.

use rushlight_ir::library::{AttentionProblem, Call, Heads, Library, Role};

/// Sizes or strides by batch entry, head, row and column.
pub(super) type Dims = [usize; 4];

const FORWARD_VECTORS: &[Role] = &[Role::Queries, Role::Keys, Role::Values, Role::Output];
const GRADIENT_VECTORS: &[Role] =
    &[Role::OutputGrad, Role::QueriesGrad, Role::KeysGrad, Role::ValuesGrad];

/// All that a plan depends on, so equal layers share one.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Signature {
    pub problem: AttentionProblem,
    pub is_backward: bool,
    strides: Vec<(Role, Dims)>,
}

impl Signature {
    fn new(
        problem: AttentionProblem,
        is_backward: bool,
        strides: impl Fn(Role, Dims) -> Dims,
    ) -> Signature {
        let roles = FORWARD_VECTORS.iter().chain(if is_backward { GRADIENT_VECTORS } else { &[] });
        let strides = roles.map(|&role| (role, strides(role, vector_sizes(&problem, role))));
        Signature { problem, is_backward, strides: strides.collect() }
    }

    pub fn of(problem: AttentionProblem, call: &Call) -> Signature {
        let is_backward = matches!(call.op, Library::AttentionGrad(_));
        Signature::new(problem, is_backward, |role, sizes| strides(call.heads(role), sizes))
    }

    /// A pass whose vectors are each stored densely, with positions before heads.
    pub fn dense(problem: AttentionProblem, is_backward: bool) -> Signature {
        Signature::new(problem, is_backward, |_, [_, heads, positions, size]| {
            [positions * heads * size, size, heads * size, 1]
        })
    }

    pub fn strides(&self, role: Role) -> Dims {
        self.strides.iter().find(|(own, _)| *own == role).expect("the pass has these vectors").1
    }
}

pub(super) fn vector_sizes(problem: &AttentionProblem, role: Role) -> Dims {
    let AttentionProblem { batch, heads, kv_heads, queries, keys, head_size, .. } = *problem;
    match role {
        Role::Keys | Role::Values | Role::KeysGrad | Role::ValuesGrad => {
            [batch, kv_heads, keys, head_size]
        }
        _ => [batch, heads, queries, head_size],
    }
}

/// A plan may give a dimension of size 1 any stride, but cuDNN reads the layout from all of them.
pub(super) fn strides(of: Heads, [batch, heads, positions, size]: Dims) -> Dims {
    let head_stride = if heads == 1 { size } else { of.head_stride };
    let whole = (heads * head_stride).max(positions * of.position_stride);
    [if batch == 1 { whole } else { of.batch_stride }, head_stride, of.position_stride, 1]
}
