// Attention's gradient in two kernels, each of which alone sums what it writes: the same bits on every run, and no
// scores in memory.
//
// A warpgroup owns 64 rows and sweeps over the columns that they meet. In the first kernel the rows are queries, the
// columns keys, and the result is dq. In the second (BY_KEY) they trade places, and the results are dk and dv. Either way,
//     scores = own[0] swept[0]ᵀ, from q and k         d_weights = own[1] swept[1]ᵀ, from d_output and v
//     first result += d_scores swept[0]               second result += weights swept[1]
// One more warpgroup fetches the tiles, which the others share. With several PARTS, each sweeps some of the query heads
// of a key head, and leaves its sums in f32 behind the terms.
constexpr u32 ROWS = BY_KEY ? KEYS : QUERIES, COLS = BY_KEY ? QUERIES : KEYS;
constexpr u32 OWN_HEADS = BY_KEY ? KV_HEADS * PARTS : HEADS, SWEPT_HEADS = HEADS / OWN_HEADS;
constexpr u32 BLOCK_ROWS = 64 * GROUPS, BLOCKS = (ROWS + BLOCK_ROWS - 1) / BLOCK_ROWS;
// A causal sweep grows with its row, so a piece of work is two blocks from opposite ends.
constexpr u32 PIECES_OF_HEAD = CAUSAL ? (BLOCKS + 1) / 2 : BLOCKS, PIECES = BATCH * OWN_HEADS * PIECES_OF_HEAD;
// The first kernel also holds the output.
constexpr u32 OWN_TILES = BY_KEY ? 2 : 3;
constexpr u32 BOX_BYTES = 64 * LINE, TILE_BYTES = HEAD_SIZE / 64 * BOX_BYTES, SWEPT_BYTES = SPAN / 64 * TILE_BYTES;
constexpr u32 SLOT_BYTES = GROUPS * OWN_TILES * TILE_BYTES, TERMS_BYTES = BY_KEY ? 2 * 4 * SPAN : 0;

struct Maps { TensorMap own[3], swept[2]; };

struct Memory {
    u32 start;
    INLINE u32 own(u32 slot, u32 group, u32 tile) const { return start + slot * SLOT_BYTES + (group * OWN_TILES + tile) * TILE_BYTES; }
    INLINE u32 swept(u32 stage, u32 tile) const { return own(SLOTS, 0, 0) + (2 * stage + tile) * SWEPT_BYTES; }
    INLINE u32 terms(u32 stage) const { return swept(STAGES, 0) + stage * TERMS_BYTES; }
    INLINE u32 filled(u32 stage) const { return terms(STAGES) + 8 * stage; }
    INLINE u32 slot_filled(u32 slot) const { return filled(STAGES + slot); }
    INLINE u32 emptied(u32 stage) const { return slot_filled(SLOTS + stage); }
    INLINE u32 slot_emptied(u32 slot) const { return emptied(STAGES + slot); }
};

// A block of rows, as one of those that this thread block works through.
struct Block {
    u32 piece = blockIdx.x;
    bool is_second = false;
    INLINE bool exists() const { return piece < PIECES; }
    INLINE void advance() {
        is_second = CAUSAL && !is_second && 2 * (piece % PIECES_OF_HEAD) + 1 < BLOCKS;
        if (!is_second) piece += gridDim.x;
    }
    INLINE u32 entry() const { return piece / PIECES_OF_HEAD / OWN_HEADS; }
    INLINE u32 head() const { return piece / PIECES_OF_HEAD % OWN_HEADS; }
    INLINE u32 top() const { return (is_second ? BLOCKS - 1 - piece % PIECES_OF_HEAD : piece % PIECES_OF_HEAD) * BLOCK_ROWS; }
    INLINE u32 first_col() const { return CAUSAL && BY_KEY ? top() / SPAN * SPAN : 0; }
    INLINE u32 end_col() const { return CAUSAL && !BY_KEY ? min(top() + BLOCK_ROWS, COLS) : COLS; }
    // Where the terms of a query start: its log-sum-exp to base 2, and 64 further on its `d_output · output`. Sixteen
    // queries are ordered so that one load gets the four that a thread of the second kernel needs.
    INLINE u64 terms(u32 swept_head, u32 query) const {
        const u64 head = (u64)(piece / PIECES_OF_HEAD) * SWEPT_HEADS + swept_head;
        return 2 * (head * PADDED_QUERIES + query / 64 * 64) + (query & 49 | (query & 6) << 1 | (query & 8) >> 2);
    }
};

#define EACH_SPAN(block) \
    _Pragma("unroll 1") for (u32 swept_head = 0; swept_head < SWEPT_HEADS; ++swept_head) \
    _Pragma("unroll 1") for (u32 col = block.first_col(); col < block.end_col(); col += SPAN, ring.advance())

INLINE void fetch_tile(u32 to, const TensorMap& map, u32 position, u32 head, u32 entry, u32 barrier) {
    EACH(i, HEAD_SIZE / 64) copy_tile(to + i * BOX_BYTES, map, 64 * i, position, head, entry, barrier);
}

INLINE void fetch(Memory memory, const Maps& maps, const float* terms) {
    Ring<SLOTS> slots;
    Ring<STAGES> ring;
    for (Block block; block.exists(); block.advance(), slots.advance()) {
        const u32 slot_filled = memory.slot_filled(slots.stage);
        wait_for(memory.slot_emptied(slots.stage), slots.parity ^ 1);
        arrive_and_expect(slot_filled, SLOT_BYTES);
        EACH(group, GROUPS) EACH(tile, OWN_TILES) {
            fetch_tile(memory.own(slots.stage, group, tile), maps.own[tile], block.top() + 64 * group,
                       block.head() / PARTS, block.entry(), slot_filled);
        }
        EACH_SPAN(block) {
            const u32 filled = memory.filled(ring.stage);
            const u32 head = BY_KEY ? block.head() * SWEPT_HEADS + swept_head : block.head() / (HEADS / KV_HEADS);
            wait_for(memory.emptied(ring.stage), ring.parity ^ 1);
            arrive_and_expect(filled, 2 * SWEPT_BYTES + TERMS_BYTES);
            EACH(tile, 2) EACH(i, SPAN / 64) {
                fetch_tile(memory.swept(ring.stage, tile) + i * TILE_BYTES, maps.swept[tile], col + 64 * i, head, block.entry(), filled);
            }
            if (BY_KEY) copy_bytes(memory.terms(ring.stage), terms + block.terms(swept_head, col), TERMS_BYTES, filled);
        }
    }
}

// The warpgroups take turns at the exponentials, so that the products of one run meanwhile.
INLINE void take_turn(u32 group) { meet_at_barrier(1 + group, 2 * GROUP); }
INLINE void pass_turn(u32 group) { arrive_at_barrier(1 + (group + 1) % GROUPS, 2 * GROUP); }

// What a thread holds of its warpgroup's rows.
struct Sweep {
    u32 group, top, own;
    float exponent_scale;
    // The terms of its two queries, in the first kernel.
    float terms[2][2];
    float results[1 + BY_KEY][HEAD_SIZE / 2] = {};

    INLINE u32 row(u32 lower) const { return top + threadIdx.x % GROUP / WARP * 16 + threadIdx.x % WARP / 4 + 8 * lower; }

    template <int WIDTH> INLINE void multiply(float (&sums)[WIDTH / 2], u32 tile, u32 swept) const {
        const u64 a = factor_at(own) + tile * TILE_BYTES / 16, b = factor_at(swept) + tile * SWEPT_BYTES / 16;
        EACH(i, HEAD_SIZE / 16) {
            const u32 along = i / 4 * BOX_BYTES / 16 + i % 4 * 2;
            start_product<WIDTH, 0>(sums, a + along, b + along, i > 0);
        }
        end_products();
    }

    // Calls `use` with the index of each sum and the term `which` of its query.
    template <int WIDTH, class Use> INLINE void with_terms(u32 which, u32 col_terms, Use use) const {
        EACH(chunk, WIDTH / 16) {
            u32 words[4];
            if (BY_KEY) load_shared(words, col_terms + (chunk / 4 * 2 + which) * 256 + chunk % 4 * 64 + threadIdx.x % 4 * 16);
            EACH(i, 8) use(8 * chunk + i, BY_KEY ? __uint_as_float(words[i / 4 * 2 + i % 2]) : terms[which][i / 2 % 2]);
        }
    }

    // A query past the end needs no mask, since its log-sum-exp is infinite, and a key past the end in the second
    // kernel spoils only a row that is never written.
    template <int WIDTH> INLINE void hide_unseen(float (&weights)[WIDTH / 2], u32 col) const {
        const bool has_unseen = CAUSAL ? (BY_KEY ? col < top + 64 : col + WIDTH > top) : !BY_KEY && COLS % 64 && col + WIDTH > COLS;
        if (!has_unseen) return;
        const i32 edge = (CAUSAL ? row(0) : COLS - 1) - col - threadIdx.x % 4 * 2;
        EACH(i, WIDTH / 2) {
            const i32 offset = i / 4 * 8 + i % 2 - (CAUSAL ? i / 2 % 2 * 8 : 0);
            if (BY_KEY ? offset < edge : offset > edge) weights[i] = 0.0f;
        }
    }

    template <int WIDTH> INLINE void add_columns(u32 col, u32 swept, u32 col_terms) {
        float weights[WIDTH / 2], d_weights[WIDTH / 2];
        begin_products();
        multiply<WIDTH>(weights, 0, swept);
        multiply<WIDTH>(d_weights, 1, swept);
        take_turn(group);
        wait_for_products<1>();
        settle(weights);
        with_terms<WIDTH>(0, col_terms, [&](int i, float log_sum) { weights[i] = quick_exp2(fmaf(weights[i], exponent_scale, -log_sum)); });
        settle(weights);
        pass_turn(group);
        hide_unseen<WIDTH>(weights, col);
        wait_for_products<0>();
        settle(d_weights);
        with_terms<WIDTH>(1, col_terms, [&](int i, float mean) { d_weights[i] = weights[i] * (d_weights[i] - mean); });

        u32 factors[1 + BY_KEY][WIDTH / 4];
        EACH(i, WIDTH / 4) {
            factors[0][i] = bf16_pair(d_weights[2 * i], d_weights[2 * i + 1]);
            if (BY_KEY) factors[BY_KEY][i] = bf16_pair(weights[2 * i], weights[2 * i + 1]);
        }
        EACH(tile, 1 + BY_KEY) settle(factors[tile]), settle(results[tile]);
        begin_products();
        EACH(tile, 1 + BY_KEY) EACH(i, WIDTH / 16) {
            start_adding_product<HEAD_SIZE>(results[tile], factors[tile] + 4 * i, factor_at(swept) + tile * SWEPT_BYTES / 16 + i * LINE);
        }
        end_products();
        wait_for_products<0>();
        EACH(tile, 1 + BY_KEY) settle(factors[tile]), settle(results[tile]);
    }

    INLINE bool sees(u32 col) const { return col < COLS && (!CAUSAL || (BY_KEY ? col >= top : col <= top)); }

    INLINE void add_span(u32 col, u32 swept, u32 col_terms) {
        const bool sees_first = top < ROWS && sees(col), sees_second = SPAN > 64 && top < ROWS && sees(col + 64);
        if (sees_first && sees_second) {
            add_columns<SPAN>(col, swept, col_terms);
        } else if (sees_first || sees_second) {
            add_columns<64>(col + sees_second * 64, swept + sees_second * TILE_BYTES, col_terms + sees_second * 2 * 4 * 64);
        } else {
            take_turn(group), pass_turn(group);
        }
    }

    // Both tiles are swizzled alike, so a dot product may take their vectors in any order.
    INLINE float mean_d_weight(u32 lower) const {
        const u32 line = row(lower) - top;
        float sum = 0.0f;
        EACH(i, HEAD_SIZE / 32) {
            const u32 at = own + i / 2 * BOX_BYTES + line * LINE + ((i ^ line) % 2 * 4 + threadIdx.x % 4) * 16;
            u32 a[4], b[4];
            load_shared(a, at + TILE_BYTES), load_shared(b, at + 2 * TILE_BYTES);
            EACH(k, 4) {
                sum = fmaf(__uint_as_float(a[k] << 16), __uint_as_float(b[k] << 16), sum);
                sum = fmaf(__uint_as_float(a[k] & 0xffff0000u), __uint_as_float(b[k] & 0xffff0000u), sum);
            }
        }
        EACH(i, 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, 1 << i);
        return sum;
    }

    // Neighbouring threads trade pairs, so that each store fills whole sectors.
    INLINE void write(u32 tile, float factor, u16* __restrict__ head, u64 row_stride) const {
        const bool is_odd = threadIdx.x % 2;
        EACH(lower, 2) EACH(i, HEAD_SIZE / 16) {
            const float* sums = results[tile] + 8 * i + 2 * lower;
            const u32 left = bf16_pair(factor * sums[0], factor * sums[1]), right = bf16_pair(factor * sums[4], factor * sums[5]);
            const u32 traded = __shfl_xor_sync(WHOLE_WARP, is_odd ? left : right, 1);
            u16* to = head + row(lower) * row_stride + 16 * i + is_odd * 8 + threadIdx.x % 4 / 2 * 4;
            if (ROWS % BLOCK_ROWS == 0 || row(lower) < ROWS) *(uint2*)to = is_odd ? make_uint2(traded, right) : make_uint2(left, traded);
        }
    }

    INLINE void write_part(u32 tile, float factor, float* __restrict__ part) const {
        EACH(lower, 2) EACH(i, HEAD_SIZE / 8) {
            const float* sums = results[tile] + 4 * i + 2 * lower;
            float* to = part + (u64)row(lower) * HEAD_SIZE + 8 * i + threadIdx.x % 4 * 2;
            if (ROWS % BLOCK_ROWS == 0 || row(lower) < ROWS) *(float2*)to = make_float2(factor * sums[0], factor * sums[1]);
        }
    }
};

INLINE void load_log_sums(float (&log_sums)[2], Block block, u32 group, const float* __restrict__ log_sum_exp) {
    EACH(lower, 2) {
        const u32 query = Sweep{group, block.top() + 64 * group}.row(lower);
        const bool exists = block.exists() && query < QUERIES;
        log_sums[lower] = exists ? log_sum_exp[(u64)(block.piece / PIECES_OF_HEAD) * QUERIES + query] : __uint_as_float(0x7f800000u);
    }
}

extern "C" __global__ void __launch_bounds__((GROUPS + 1) * GROUP, 1) $name(
    const __grid_constant__ Maps maps, const float* __restrict__ scale_slot, const float* __restrict__ log_sum_exp,
    float* __restrict__ terms, u16* __restrict__ first_result, u16* __restrict__ second_result) {
    extern __shared__ u8 dynamic[];
    const Memory memory = {((u32)__cvta_generic_to_shared(dynamic) + 1023) & ~1023u};
    if (threadIdx.x == 0) {
        EACH(i, STAGES + SLOTS) start_barrier(memory.filled(i), 1), start_barrier(memory.emptied(i), 4 * GROUPS);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    const u32 group = __shfl_sync(WHOLE_WARP, threadIdx.x / GROUP, 0);
    if (group == GROUPS) {
        take_registers<24>();
        if (threadIdx.x % GROUP == 0) fetch(memory, maps, terms);
    } else {
        take_registers<240>();
        const float scale = *scale_slot;
        const bool signals = threadIdx.x % WARP == 0;
        Ring<SLOTS> slots;
        Ring<STAGES> ring;
        // Loaded a block ahead, so that nobody waits for them.
        float log_sums[2];
        if (!BY_KEY) load_log_sums(log_sums, Block(), group, log_sum_exp);
        if (group == GROUPS - 1) pass_turn(group);
        for (Block block; block.exists(); block.advance(), slots.advance()) {
            Sweep sweep = {group, block.top() + 64 * group, memory.own(slots.stage, group, 0), scale * LOG2_E};
            wait_for(memory.slot_filled(slots.stage), slots.parity);
            if (!BY_KEY) {
                EACH(lower, 2) {
                    sweep.terms[0][lower] = log_sums[lower] * LOG2_E, sweep.terms[1][lower] = sweep.mean_d_weight(lower);
                    if (threadIdx.x % 4 == 0 && sweep.top < PADDED_QUERIES) {
                        EACH(which, 2) terms[block.terms(0, sweep.row(lower)) + 64 * which] = sweep.terms[which][lower];
                    }
                }
                Block next = block;
                next.advance();
                load_log_sums(log_sums, next, group, log_sum_exp);
            }
            EACH_SPAN(block) {
                wait_for(memory.filled(ring.stage), ring.parity);
                sweep.add_span(col, memory.swept(ring.stage, 0), memory.terms(ring.stage));
                __syncwarp();
                if (signals) arrive(memory.emptied(ring.stage));
            }
            if (signals) arrive(memory.slot_emptied(slots.stage));
            EACH(tile, 1 + BY_KEY) {
                const float factor = tile ? 1.0f : scale;
                if (PARTS > 1) {
                    const u64 part = tile * BATCH * OWN_HEADS + block.piece / PIECES_OF_HEAD;
                    sweep.write_part(tile, factor, terms + TERMS + part * ROWS * HEAD_SIZE);
                } else {
                    constexpr u64 strides[2][3] = $strides;
                    u16* head = (tile ? second_result : first_result) + block.entry() * strides[tile][0] + block.head() * strides[tile][1];
                    sweep.write(tile, factor, head, strides[tile][2]);
                }
            }
        }
    }
}
