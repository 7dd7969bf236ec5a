// One round of a stable merge sort of the entries by their index. The list is sorted in runs, and
// each thread finds where its entry goes when WAYS neighbouring runs become one.
const WAYS = $WAYSu;

fn entry_at(place: u32) -> u32 {
#if $FIRST_ROUND
    return place;
#else
    return bitcast<u32>(load_order(place));
#end
}

fn index_at(place: u32) -> u32 { return load_indices(entry_at(place)).x; }

@compute @workgroup_size($THREADS)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let place = (first_group() + local_group).x * $THREADSu + thread;
    if place >= args.count { return; }
    let index = index_at(place);
    let own_run = place / args.run;
    let first_run = own_run / WAYS * WAYS;
    var destination = first_run * args.run + place % args.run;
    for (var run = first_run; run < min(first_run + WAYS, args.runs); run++) {
        let start = run * args.run;
        // An equal index goes first if it comes from an earlier run.
        let bound = index + u32(run < own_run);
        var low = 0u;
        var high = select(min(args.run, args.count - start), 0u, run == own_run);
        while low < high {
            let middle = low + (high - low) / 2u;
            if index_at(start + middle) < bound { low = middle + 1u; } else { high = middle; }
        }
        destination += low;
    }
    store_sorted(destination, bitcast<i32>(entry_at(place)));
}
