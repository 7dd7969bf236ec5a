// Products of rows in groups. The z of a workgroup is its group, and it works on tiles of 64 x 64, with 4 x 4 sums
// in each thread.
const TILE = 64u;
const DEPTH = 16u;

// Both hold a line of 16 quads for each term.
var<workgroup> lefts: array<vec4f, 256>;
var<workgroup> rights: array<vec4f, 256>;
// Barriers need loops whose bounds are known to be the same in all threads.
var<workgroup> shared_rows: vec2u;

fn rows_of(group: u32, thread: u32) -> vec2u {
    if thread == 0u {
        shared_rows = vec2u(select(0u, u32(load_ends(max(group, 1u) - 1u)), group > 0u), u32(load_ends(group)));
    }
    return workgroupUniformLoad(&shared_rows);
}

// Each thread brings one quad of each factor, and adds DEPTH terms to its sums.
fn add_terms(sums: ptr<function, array<vec4f, 4>>, thread: u32, slot: u32, left: vec4f, right: vec4f) {
    workgroupBarrier();
    lefts[slot] = left;
    rights[slot] = right;
    workgroupBarrier();
#each TERM in 16
    let left_$TERM = lefts[$TERMu * 16u + thread / 16u];
    let right_$TERM = rights[$TERMu * 16u + thread % 16u];
#each ROW in 4
    (*sums)[$ROW] += left_$TERM[$ROW] * right_$TERM;
#end
#end
}

// `corner` is the first row and column of the tile in the output, and `limits` are the ends of both.
fn store_sums(sums: array<vec4f, 4>, thread: u32, corner: vec2u, limits: vec2u) {
    let at = corner + vec2u(thread / 16u, thread % 16u) * 4u;
#each ROW in 4
    if at.x + $ROWu < limits.x && at.y < limits.y { store4_output((at.x + $ROWu) * limits.y + at.y, limits.y - at.y, sums[$ROW]); }
#end
}

#if $OUTER
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = first_group() + local_group;
    let rows = rows_of(group.z, thread);
    let own = group.yx * TILE + thread % 16u * 4u;
    var sums = array<vec4f, 4>();
    for (var first = rows.x; first < rows.y; first += DEPTH) {
        let row = first + thread / 16u;
        var left = vec4f();
        var right = vec4f();
        if row < rows.y && own.x < args.height { left = load4_input_0(row * args.height + own.x, args.height - own.x); }
        if row < rows.y && own.y < args.width { right = load4_input_1(row * args.width + own.y, args.width - own.y); }
        add_terms(&sums, thread, thread, left, right);
    }
    let top = group.z * args.height;
    store_sums(sums, thread, vec2u(top + group.y * TILE, group.x * TILE), vec2u(top + args.height, args.width));
}
#else
#if $PACKED
// The high bits of a block's bytes are the first half of its values, and the low bits the second.
fn load_weight_0(at: u32) -> f32 {
    let byte = at / $BLOCKu * ($BLOCKu / 2u) + at % ($BLOCKu / 2u);
    let shift = byte % 4u * 8u + select(0u, 4u, at % $BLOCKu < $BLOCKu / 2u);
    return decoded(bitcast<u32>(load_codes(byte / 4u)) >> shift, scale_of(at / $BLOCKu));
}
#end

// The y of a workgroup is a band of rows, of which it takes those that are in its group.
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = first_group() + local_group;
    let rows = clamp(rows_of(group.z, thread), vec2u(group.y * args.band), vec2u((group.y + 1u) * args.band));
    // Neighbouring threads fetch neighbouring terms.
    let slot = thread % 16u * 16u + thread / 16u;
    for (var top = rows.x; top < rows.y; top += TILE) {
        var sums = array<vec4f, 4>();
#each STRETCH in $STRETCHES
        for (var first = 0u; first < args.inputs_$STRETCH; first += DEPTH) {
            let term = first + thread % 16u;
            let matrix = group.z * args.inputs_$STRETCH * args.outputs;
            var left = vec4f();
            var right = vec4f();
            if term < args.inputs_$STRETCH {
#each LANE in 4
                let row_$LANE = top + thread / 16u * 4u + $LANEu;
                let col_$LANE = group.x * TILE + thread / 16u * 4u + $LANEu;
                if row_$LANE < rows.y { left[$LANE] = load_input_$STRETCH(row_$LANE * args.inputs_$STRETCH + term); }
#if $TURNED
                if col_$LANE < args.outputs { right[$LANE] = load_weight_$STRETCH(matrix + term * args.outputs + col_$LANE); }
#else
                if col_$LANE < args.outputs { right[$LANE] = load_weight_$STRETCH(matrix + col_$LANE * args.inputs_$STRETCH + term); }
#end
#end
            }
            add_terms(&sums, thread, slot, left, right);
        }
#end
        store_sums(sums, thread, vec2u(top, group.x * TILE), vec2u(rows.y, args.outputs));
    }
}
#end
