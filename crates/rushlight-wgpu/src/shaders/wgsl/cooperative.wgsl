// Matrices of SIZE x SIZE that a subgroup holds and multiplies as one. A subgroup that does so is a
// team. No thread can reach an element of them, so all values pass through the workgroup's memory.
enable f16;
enable wgpu_cooperative_matrix;
// naga cannot tell that a subgroup's number is the same in all its threads.
diagnostic(off, derivative_uniformity);

const SIZE = $SIZEu;
const TEAMS = $TEAMSu;
const THREADS = $THREADSu;
alias Left = coop_mat$SIZEx$SIZE<f16, A>;
alias Right = coop_mat$SIZEx$SIZE<f16, B>;
alias Sums = coop_mat$SIZEx$SIZE<f32, C>;

#if $IN_QUADS
const CELL = 4u;
var<workgroup> halves: array<vec4<f16>, $HALVESu / CELL>;
var<workgroup> floats: array<vec4f, $FLOATSu / CELL>;

fn stage4(at: u32, words: vec2u) { halves[at / CELL] = bitcast<vec4<f16>>(words); }

fn staged_sums(at: u32) -> vec4f { return floats[at / CELL]; }
#else
const CELL = 1u;
var<workgroup> halves: array<f16, $HALVES>;
var<workgroup> floats: array<f32, $FLOATS>;

fn stage4(at: u32, words: vec2u) {
    let quad = bitcast<vec4<f16>>(words);
#each LANE in 4
    halves[at + $LANEu] = quad[$LANE];
#end
}

fn staged_sums(at: u32) -> vec4f { return vec4f(floats[at], floats[at + 1u], floats[at + 2u], floats[at + 3u]); }
#end

fn stage8(at: u32, words: vec4u) { stage4(at, words.xy); stage4(at + 4u, words.zw); }

// A factor whose lines lie `pitch` apart, and run along the sum or across it. The `T` forms of
// WGSL's functions are those for consecutive rows.
fn left_along(at: u32, pitch: u32) -> Left { return coopLoadT<Left>(&halves[at / CELL], pitch / CELL); }
fn left_across(at: u32, pitch: u32) -> Left { return coopLoad<Left>(&halves[at / CELL], pitch / CELL); }
fn right_along(at: u32, pitch: u32) -> Right { return coopLoad<Right>(&halves[at / CELL], pitch / CELL); }
fn right_across(at: u32, pitch: u32) -> Right { return coopLoadT<Right>(&halves[at / CELL], pitch / CELL); }

fn stage_sums(at: u32, pitch: u32, sums: Sums) {
    // naga 31 panics if the store's own statement computes its arguments.
    let start = &floats[at / CELL];
    let stride = pitch / CELL;
    coopStoreT(sums, start, stride);
}
