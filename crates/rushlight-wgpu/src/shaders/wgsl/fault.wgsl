// Whether an index was out of range; then the first such index's limit, and its two words.
@group(0) @binding($BINDING) var<storage, read_write> fault: array<atomic<u32>, 4>;

fn checked_index(index: vec2u, limit: u32) -> u32 {
    let is_inside = (index.y == 0u) & (index.x < limit);
    if !is_inside {
        if atomicExchange(&fault[0], 1u) == 0u {
            atomicStore(&fault[1], limit);
            atomicStore(&fault[2], index.x);
            atomicStore(&fault[3], index.y);
        }
    }
    return select(0u, index.x, is_inside);
}
