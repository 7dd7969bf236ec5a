use rushlight_ir::DType::{BF16, F16, F32, I32, I64};
use rushlight_ir::library::{Call, Library, PagedAttention, Role};

use super::{Arena, Expected};

#[test]
fn paged_attention_over_split_keys_matches_naive_code() {
    let (heads, kv_heads, head_size, pages, page_size, width) = (6, 2, 12, 50, 16, 400);
    let cases = [(F32, [6000, 3], 9999), (BF16, [0, 300], 9999), (F16, [700, 129], 290)];
    for (dtype, lengths, window) in cases {
        let (rows, capped, has_sinks) = (lengths.len(), false, false);
        let op = PagedAttention {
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
        };
        let mut arena = Arena::default();
        let [queries, output] = [(); 2].map(|()| arena.random(dtype, rows * heads * head_size));
        let cache = arena.random(dtype, pages * page_size * op.token_size());
        let page = |entry: usize| (entry + entry / 3 * 7) % pages;
        let places = [
            (Role::Queries, queries),
            (Role::Cache, cache),
            (Role::Pages, arena.push(I32, (0..rows * width).map(|entry| page(entry) as f64))),
            (Role::Lengths, arena.push(I32, lengths.map(|length: usize| length as f64))),
            (Role::Window, arena.push(I64, [window as f64])),
            (Role::Scale, arena.push(F32, [2.0])),
            (Role::Output, output),
        ];

        let mut expected = Expected::default();
        let get = |place, index| arena.get(place, dtype, index);
        for query in 0..rows * heads {
            let (row, key_head) = (query / heads, query % heads / (heads / kv_heads));
            let seen = lengths[row].saturating_sub(window)..lengths[row];
            let weights = Vec::from_iter(seen.map(|position| {
                let token =
                    page(row * width + position / page_size) * page_size + position % page_size;
                let key = token * op.token_size() + key_head * head_size;
                let term = |i| get(queries, query * head_size + i) * get(cache, key + i);
                (key + op.token_size() / 2, (2.0 * (0..head_size).map(term).sum::<f64>()).exp())
            }));
            let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
            for i in 0..head_size {
                let terms =
                    weights.iter().map(|(value, weight)| weight / total * get(cache, value + i));
                expected.set(output, dtype, query * head_size + i, terms.sum());
            }
        }
        expected.check(&arena, &[Call::dense(Library::PagedAttention(op), &places).into()], 1e-5);
    }
}
