// Gives each piece the state in its slot of the cache, or zeros if its slot is negative.
@compute @workgroup_size($THREADS)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = first_group() + local_group;
    let element = group.x * $THREADSu + thread;
    let piece = group.z;
    if element >= args.of_piece { return; }
    let slot = load_slots(piece);
    let kept = load_cache(u32(max(slot, 0i)) * args.of_piece + element);
    store_states(piece * args.of_piece + element, select(0.0, kept, slot >= 0i));
}
