//! Attention of single queries to keys and values that lie in pages.

use std::fmt;

use super::{Form, LibraryOp, Operand, Role};
use crate::DType;

/// One query for each of `rows` sequences, each of which has pages of its own in one cache.
///
/// | Role | What it is |
/// |---|---|
/// | `Queries`, `Output` | `[rows, heads, head size]` |
/// | `Cache` | `[pages, page size, 2, key heads, head size]`: each token's keys, and then its values |
/// | `Pages` | `i32` `[rows, width]`: position `p` of a row lies in its page `p / page size` |
/// | `Lengths` | `i32` `[rows]`: a row sees the positions before this |
/// | `Window` | An `i64` in a scalar slot, from 1 to `i32::MAX`: a row sees no more than its last so many |
/// | `Scale`, `Cap`, `Sinks` | As in [`super::AttentionOptions::arguments`] |
///
/// Only what a row sees is read. A row that sees nothing gives zeros. A length outside
/// `0..=width * page size`, or a seen page outside `0..pages`, is an index fault and counts as 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct PagedAttention {
    pub rows: usize,
    pub heads: usize,
    /// Divides `heads`. Query head `h` uses key and value head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    pub head_size: usize,
    pub pages: usize,
    pub page_size: usize,
    /// The pages that are listed for each row.
    pub width: usize,
    pub dtype: DType,
    pub capped: bool,
    pub has_sinks: bool,
}

impl PagedAttention {
    /// The roles of the node's arguments, in their order.
    pub fn arguments(&self) -> Vec<Role> {
        use Role::*;
        let mut roles = vec![Queries, Cache, Pages, Lengths, Window, Scale];
        if self.capped {
            roles.push(Cap);
        }
        if self.has_sinks {
            roles.push(Sinks);
        }
        roles
    }

    /// The most positions that a row can have.
    pub fn positions(&self) -> usize {
        self.width * self.page_size
    }

    /// The elements of one token in the cache.
    pub fn token_size(&self) -> usize {
        2 * self.kv_heads * self.head_size
    }

    fn operand(&self, role: Role) -> Operand {
        let PagedAttention { rows, heads, head_size, pages, page_size, width, dtype, .. } = *self;
        let (shape, dtype, form): (&[usize], _, _) = match role {
            Role::Queries | Role::Output => (&[rows, heads, head_size], dtype, Form::Dense),
            Role::Cache => (&[pages, page_size, self.token_size()], dtype, Form::Aligned),
            Role::Pages => (&[rows, width], DType::I32, Form::Dense),
            Role::Lengths => (&[rows], DType::I32, Form::Dense),
            Role::Window => (&[], DType::I64, Form::Aligned),
            Role::Scale | Role::Cap => (&[], DType::F32, Form::Aligned),
            Role::Sinks => (&[heads], DType::F32, Form::Dense),
            _ => unreachable!("a paged attention has no {role:?}"),
        };
        Operand::read(role, shape, dtype, form)
    }
}

impl LibraryOp for PagedAttention {
    fn operands(&self) -> Vec<Operand> {
        let arguments = self.arguments().into_iter().map(|role| self.operand(role));
        arguments.chain([self.operand(Role::Output).written()]).collect()
    }

    /// A plan does not know how much of the cache is seen, so none of it is counted.
    fn bytes(&self) -> u64 {
        2 * self.operand(Role::Queries).bytes()
    }
}

impl fmt::Display for PagedAttention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let PagedAttention { rows, dtype, heads, kv_heads, head_size, .. } = self;
        write!(f, "paged attention {rows} of {dtype} {heads}/{kv_heads} heads of {head_size}")?;
        f.write_str(if self.capped { ", capped" } else { "" })?;
        f.write_str(if self.has_sinks { ", with sinks" } else { "" })
    }
}
