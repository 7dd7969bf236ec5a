//! Attention to a cache of pages, for decoding.

use rushlight_ir::Literal;
use rushlight_ir::graph::Op;
use rushlight_ir::library::{PagedAttention, Role};

use super::AttentionOptions;
use crate::{DType, Tensor};

impl Tensor {
    /// Attention of one query in each of many sequences, `[rows, heads, head size]`, to what a cache
    /// holds of that sequence. It reads nothing else, and has no gradient.
    ///
    /// `cache` is `[pages, page size, 2, key heads, head size]`, with each token's keys before its
    /// values. The integers `pages` of `[rows, any]` list each sequence's pages in order, and `lengths`
    /// of `[rows]` count its tokens. One that is out of range fails the next read.
    ///
    /// Of the `options`, it takes a scale, a soft cap, sinks, and a window that ends at the last token.
    #[track_caller]
    pub fn paged_attention(
        &self,
        cache: &Tensor,
        pages: &Tensor,
        lengths: &Tensor,
        options: &AttentionOptions,
    ) -> Tensor {
        let (queries, cache) = (self.autocast(), cache.autocast());
        queries.check_float("paged_attention");
        let op = sizes(&queries, &cache, pages, options).filter(|op| lengths.shape() == [op.rows]);
        let Some(op) = op else {
            panic!(
                "paged_attention: queries {queries:?}, the cache {cache:?}, pages {pages:?} and lengths {lengths:?} do not fit"
            );
        };
        let AttentionOptions { dropout, mask, lengths: padding, ranges, .. } = options;
        let is_plain = *dropout == 0.0 && mask.is_none() && padding.is_none() && ranges.is_none();
        assert!(is_plain, "paged_attention takes no dropout, mask, ranges or further lengths");
        let window = options.window.unwrap_or(usize::MAX).min(i32::MAX as usize);
        assert!(window > 0, "paged_attention: the window is empty");
        let scale = options.checked_scale(op.heads, op.head_size);

        let slot = |literal| Tensor::slot(literal, self.device());
        let argument = |role| match role {
            Role::Queries => Some(queries.clone()),
            Role::Cache => Some(cache.clone()),
            Role::Pages => Some(pages.narrow_indices()),
            Role::Lengths => Some(lengths.narrow_indices()),
            Role::Window => Some(slot(Literal::Int(window as i64))),
            Role::Scale => Some(slot(Literal::float(scale as f32))),
            Role::Cap => options.soft_cap.map(|cap| slot(Literal::float(cap as f32))),
            Role::Sinks => options.sinks.as_ref().map(|sinks| sinks.to(DType::F32)),
            _ => None,
        };
        let args = Vec::from_iter(op.arguments().into_iter().filter_map(argument));
        let op = Op::PagedAttention(Box::new(op));
        Tensor::record(op, &Vec::from_iter(&args), queries.own_shape(), queries.dtype())
    }
}

fn sizes(
    queries: &Tensor,
    cache: &Tensor,
    listed: &Tensor,
    options: &AttentionOptions,
) -> Option<PagedAttention> {
    let &[rows, heads, head_size] = queries.shape() else { return None };
    let &[pages, page_size, 2, kv_heads, kv_size] = cache.shape() else { return None };
    let &[listed_rows, width @ (1..)] = listed.shape() else { return None };
    let fits = (rows, head_size, queries.dtype()) == (listed_rows, kv_size, cache.dtype())
        && cache.numel() > 0
        && heads.is_multiple_of(kv_heads)
        && i32::try_from(pages.max(width) * page_size + 1).is_ok();
    let (capped, has_sinks) = (options.soft_cap.is_some(), options.sinks.is_some());
    let dtype = queries.dtype().ir();
    fits.then_some(PagedAttention {
        rows,
        heads,
        kv_heads,
        head_size,
        pages,
        page_size,
        width,
        dtype,
        capped,
        has_sinks,
    })
}
