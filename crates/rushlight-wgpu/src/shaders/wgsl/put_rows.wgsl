// A thread moves one cell of a row: a word, or a byte if rows do not fill words.
@compute @workgroup_size($THREADS)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = first_group() + local_group;
    let cell = group.x * $THREADSu + thread;
    if cell >= args.cells { return; }
    let index = load_indices(cell / args.width);
    if index < 0i { return; }
    if checked_index(i64_from_i32(index), args.rows) != u32(index) { return; }
    let at = u32(index) * args.width + cell % args.width;
    // A large target is taken in bands, which need few bindings each.
    if at / args.band == group.y { store_rows(at, load_values(cell)); }
}
