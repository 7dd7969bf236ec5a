//! The attention of encoders, in which a position sees those after it too.

use rushlight::{AttentionOptions, Tensor};

/// Attention in `heads` heads over queries, keys and values of `[rows, positions, width]`.
pub(crate) fn attend(parts: [Tensor; 3], heads: usize, options: &AttentionOptions) -> Tensor {
    let [query, key, value] =
        parts.map(|x| x.reshape([x.size(0), x.size(1), heads, x.size(2) / heads]).transpose(1, 2));
    query.attention(&key, &value, options).transpose(1, 2).flatten(2, 3)
}
