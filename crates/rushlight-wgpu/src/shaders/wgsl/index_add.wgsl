// Adds rows of values to the rows that their indices name, in an order that never changes.
//
// The sorted list of entries is cut into chunks. One dispatch sums the run of equal indices that
// each chunk starts with. In the next, the first entry of each run sums the run up to the end of its
// chunk and adds those sums for the chunks after it, so a frequent index makes no long loop.
fn entry_at(place: u32) -> u32 { return bitcast<u32>(load_order(place)); }

fn index_at(place: u32) -> u32 { return load_indices(entry_at(place)).x; }

fn sum_within_chunk(start: u32, index: u32, column: u32) -> f32 {
    var sum = 0.0;
    for (var place = start; place < min((start / args.chunk + 1u) * args.chunk, args.count); place++) {
        if index_at(place) != index { break; }
        sum += load_values(entry_at(place) * args.width + column);
    }
    return sum;
}

@compute @workgroup_size($THREADS)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = first_group() + local_group;
    let element = group.x * $THREADSu + thread;
    if element >= args.elements { return; }
    let column = element % args.width;
#if $STARTS_OF_CHUNKS
    let place = element / args.width * args.chunk;
    store_starts(element, sum_within_chunk(place, index_at(place), column));
#else
    let place = element / args.width;
    let index = index_at(place);
    // A large target is taken in bands of rows, which need few bindings each.
    if index / args.band != group.y { return; }
    if place > 0u && index_at(max(place, 1u) - 1u) == index { return; }
    var sum = sum_within_chunk(place, index, column);
    for (var chunk = place / args.chunk + 1u; chunk * args.chunk < args.count; chunk++) {
        if index_at(chunk * args.chunk) != index { break; }
        sum += load_starts(chunk * args.width + column);
    }
    let at = index * args.width + column;
    store_totals(at, load_totals(at) + sum);
#end
}
