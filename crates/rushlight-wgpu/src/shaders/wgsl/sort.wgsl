// One round of a stable merge sort of each row's positions by their keys. A row is sorted in runs,
// of which only the first `kept` entries are valid. Each thread finds where its entry goes when WAYS
// neighbouring runs become one.
const WAYS = $WAYSu;

fn entry_at(row: u32, place: u32) -> u32 {
#if $FIRST_ROUND
    return place;
#else
    return bitcast<u32>(load_order(row * args.cols + place));
#end
}

// An i64 that is less for a key that goes earlier.
fn key_at(row: u32, place: u32) -> vec2u {
    let key = load_keys(row * args.cols + entry_at(row, place));
#if $FLOATS
    // Both zeros become 0, and every NaN the largest. Inverting all bits reverses the order.
    let with_sign = select(magnitude_bits(key), 0u - magnitude_bits(key), bitcast<i32>(key) < 0);
    return vec2u(0u, select(with_sign, 0x7fffffffu, is_nan(key)) ^ args.inversion);
#else
    return key ^ vec2u(args.inversion);
#end
}

@compute @workgroup_size($THREADS)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let element = (first_group() + local_group).x * $THREADSu + thread;
    let row = element / args.cols;
    let place = element % args.cols;
    var rank = place % args.run;
    if element >= args.elements || rank >= args.kept { return; }
    let key = key_at(row, place);
    let own_run = place / args.run;
    let first_run = own_run / WAYS * WAYS;
    for (var run = first_run; run < min(first_run + WAYS, args.runs); run++) {
        let start = run * args.run;
        var low = 0u;
        var high = select(min(min(args.run, args.kept), args.cols - start), 0u, run == own_run);
        while low < high {
            let middle = low + (high - low) / 2u;
            let other = key_at(row, start + middle);
            // An equal key goes first if it comes from an earlier run.
            if lt_i64(other, key) | (eq_i64(other, key) & (run < own_run)) { low = middle + 1u; } else { high = middle; }
        }
        rank += low;
    }
    if rank >= args.kept { return; }
#if $GIVES_RESULT
    store_sorted(row * args.kept + rank, vec2u(entry_at(row, place), 0u));
#else
    store_sorted(row * args.cols + first_run * args.run + rank, bitcast<i32>(entry_at(row, place)));
#end
}
