// A workgroup computes a tile of the product, over one slice of the depth. It stages DEPTH steps of
// both factors in shared memory at a time. A quad is four neighbouring rows of `a` or columns of
// `b`; each thread keeps the sums of a few quads by a few quads in registers.
const DEPTH = $DEPTHu;
const THREADS_DOWN = $THREADS_DOWNu;
const THREADS_ACROSS = $THREADS_ACROSSu;
const QUADS_a = THREADS_DOWN * $DOWNu;
const QUADS_b = THREADS_ACROSS * $ACROSSu;
const FIRST_QUAD_a = 0u;
const FIRST_QUAD_b = QUADS_a;
const BLOCKS_DEEP = DEPTH / 4u;
// Each block of four steps is shifted, so that threads that stage the same quad hit different banks.
// Eight quads span all banks, and the blocks share those out.
const SKEW = 8u / BLOCKS_DEEP;

var<workgroup> staged: array<vec4f, DEPTH * (QUADS_a + QUADS_b) + 8u>;

fn slot(depth: u32, quad: u32) -> u32 { return depth * (QUADS_a + QUADS_b) + depth / 4u * SKEW + quad; }

// A thread stages one block: a quad by four steps. Neighbouring threads load neighbouring memory.
struct Block { quad: u32, depth: u32 }
alias Fetched = array<vec4u, 4>;

#each F in a b
#if $F in $ALONG_DEPTH
fn block_$F(number: u32) -> Block { return Block(number / BLOCKS_DEEP, number % BLOCKS_DEEP * 4u); }

// A line past the end repeats the last. Its sums are never stored.
fn fetch_$F(matrix: u32, line: u32, depth: u32, end: u32) -> Fetched {
    var block: Fetched;
#each I in 4
    block[$I] = fetch4_$F(matrix + min(line + $Iu, args.lines_$F - 1u) * args.pitch_$F + depth, remaining(depth, end));
#end
    return block;
}

// A quad that is loaded whole may reach past the slice, and what it finds there must not enter a sum.
fn by_steps_$F(block: mat4x4f, steps: u32) -> mat4x4f {
    var turned = transpose(block);
#each I in 4
    turned[$I] = select(vec4f(), turned[$I], steps > $Iu);
#end
    return turned;
}
#else
fn block_$F(number: u32) -> Block { return Block(number % QUADS_$F, number / QUADS_$F * 4u); }

fn fetch_$F(matrix: u32, line: u32, depth: u32, end: u32) -> Fetched {
    var block: Fetched;
#each I in 4
    block[$I] = fetch4_$F(matrix + (depth + $Iu) * args.pitch_$F + line, select(0u, remaining(line, args.lines_$F), depth + $Iu < end));
#end
    return block;
}

fn by_steps_$F(block: mat4x4f, steps: u32) -> mat4x4f { return block; }
#end

fn widened_$F(block: Fetched) -> mat4x4f { return mat4x4f(widen4_$F(block[0]), widen4_$F(block[1]), widen4_$F(block[2]), widen4_$F(block[3])); }

fn stage_$F(block: Block, values: mat4x4f) {
#each I in 4
    staged[slot(block.depth, FIRST_QUAD_$F + block.quad) + $Iu * (QUADS_a + QUADS_b)] = values[$I];
#end
}
#end

@compute @workgroup_size(THREADS_DOWN * THREADS_ACROSS)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = first_group() + local_group;
    let entry = group.z / args.slices;
    let start = group.z % args.slices * args.slice_depth;
    let end = min(start + args.slice_depth, args.k);
    let first_line_a = group.y * QUADS_a * 4u;
    let first_line_b = group.x * QUADS_b * 4u;
    // A thread's quads lie a row or a column of threads apart, so neighbouring threads read
    // neighbouring quads.
    let down = thread / THREADS_ACROSS;
    let across = thread % THREADS_ACROSS;
    let stages_a = thread < QUADS_a * BLOCKS_DEEP;
    let stages_b = !stages_a && thread < (QUADS_a + QUADS_b) * BLOCKS_DEEP;
    let own_a = block_a(thread);
    // For a thread that stages `a`, the difference wraps around and is not used.
    let own_b = block_b(thread - QUADS_a * BLOCKS_DEEP);

#each I in $DOWN
#each J in $ACROSS
    var sums_$I_$J = mat4x4f();
#end
#end
    // Each round multiplies what the one before staged, while its own loads are on their way.
    for (var depth = start; depth < end + DEPTH; depth += DEPTH) {
        var fetched = Fetched();
#each F in a b
        if stages_$F {
            fetched = fetch_$F(entry * args.batch_stride_$F, first_line_$F + own_$F.quad * 4u, depth + own_$F.depth, end);
        }
#end
        if depth > start {
            for (var first = 0u; first < DEPTH; first += $UNROLLu) {
#each STEP in $UNROLL
                {
                    let at = slot(first + $STEPu, 0u);
#each J in $ACROSS
                    let b_$J = staged[at + FIRST_QUAD_b + across + $Ju * THREADS_ACROSS];
#end
#each I in $DOWN
                    let a_$I = staged[at + down + $Iu * THREADS_DOWN];
#each ROW in 4
#each J in $ACROSS
                    sums_$I_$J[$ROW] = fma(vec4f(a_$I[$ROW]), b_$J, sums_$I_$J[$ROW]);
#end
#end
#end
                }
#end
            }
        }
        // There is one stage, so all must be done with it before it is overwritten.
        workgroupBarrier();
#each F in a b
        if stages_$F { stage_$F(own_$F, by_steps_$F(widened_$F(fetched), remaining(depth + own_$F.depth, end))); }
#end
        workgroupBarrier();
    }

#each I in $DOWN
#each ROW in 4
#each J in $ACROSS
    finish(group.z, first_line_a + (down + $Iu * THREADS_DOWN) * 4u + $ROWu, first_line_b + (across + $Ju * THREADS_ACROSS) * 4u, sums_$I_$J[$ROW]);
#end
#end
#end
}
