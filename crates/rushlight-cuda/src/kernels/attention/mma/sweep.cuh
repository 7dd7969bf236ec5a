// What the forward kernel and the gradient's kernels share. A thread block owns some rows of one head, and sweeps over
// the columns that they see. The rows are queries and the columns keys, or the other way round (BY_KEY). Each warp
// alone sums what it writes, in a fixed order, so every run gives the same bits and no score reaches memory.
//
// Shared memory holds STAGES of two swept tiles of COLS columns, with their terms if BY_KEY, and then the block's
// OWN_TILES. The first OVERLAID_TILES of those lie where the stages do, and are in registers while those are in use.
// A warp has BLOCKS times 16 rows, and takes a stage SPAN columns at a time. Each of the TEAMS has SLICES warps on every
// row, which divide the head between them. Behind the tiles, warps leave scores for others on the same rows.
constexpr u32 ROW_WARPS = THREADS / WARP / TEAMS / SLICES, WARP_ROWS = 16 * BLOCKS, ROWS = ROW_WARPS * WARP_ROWS;
constexpr u32 STAGE_BYTES = COLS * (2 * PITCH + (BY_KEY ? sizeof(Terms) : 0));
constexpr u32 TILE_BYTES = ROWS * PITCH;
constexpr u32 SWEPT_BYTES = STAGES * STAGE_BYTES > OVERLAID_TILES * TILE_BYTES ? STAGES * STAGE_BYTES : OVERLAID_TILES * TILE_BYTES;

// A warp's scores with one span, and its sums of vectors.
typedef float Scores[BLOCKS][SPAN / 8][4];
typedef float Vectors[BLOCKS][2 * STEPS][4];

// Each row that a thread has a share in, and each of its scores, whose row is then `i / 2`.
#define EACH_ROW(block, lower) EACH(block, BLOCKS) EACH(lower, 2)
#define EACH_SCORE(block, eighth, i) EACH(block, BLOCKS) EACH(eighth, SPAN / 8) EACH(i, 4)

// The part of a stage that a warp works on at once.
struct Span {
    // The keys and the values, or if BY_KEY the queries and the output's gradient.
    Tile tiles[2];
    u32 terms;
    // The query head, and the first column.
    u32 head, first;
    INLINE u32 col(u32 eighth, u32 i) const { return first + 8 * eighth + lane() % 4 * 2 + i % 2; }
};

// Where a thread block works.
struct Place {
    const Arguments& args;
    u32 rows, cols;
    // `head` counts key heads times their parts if BY_KEY.
    u32 entry, head, top;
    // `warp` counts among those with the same team and slice.
    u32 team, slice, warp;

    // Blocks start in the order of their numbers. The longest sweeps of a causal mask go first, so that the last blocks
    // to end are short ones. But all heads at once would not stay in the L2 cache between the blocks that read them, so
    // that order holds within sections of a few heads, each of which fills the GPU a few times over.
    INLINE Place(const Arguments& args) : args(args) {
        rows = BY_KEY ? args.keys : args.queries, cols = BY_KEY ? args.queries : args.keys;
        const u32 own_heads = BY_KEY ? args.kv_heads * args.parts : args.heads, all_heads = args.batch * own_heads;
        const u32 tiles = (rows + ROWS - 1) / ROWS, sections = max(gridDim.x / SECTION_BLOCKS, 1u);
        const u32 most_heads = (all_heads + sections - 1) / sections;
        const u32 first_head = blockIdx.x / (most_heads * tiles) * most_heads, number = blockIdx.x - first_head * tiles;
        // Within a section the head changes fastest, so the longest tile of every head starts before any shorter one.
        const u32 heads_here = min(most_heads, all_heads - first_head), own = first_head + number % heads_here;
        entry = own / own_heads, head = own % own_heads;
        team = TEAMS == 1 ? 0 : same_in_warp(threadIdx.x / WARP / ROW_WARPS / SLICES);
        slice = SLICES == 1 ? 0 : same_in_warp(threadIdx.x / WARP / ROW_WARPS % SLICES);
        warp = same_in_warp(threadIdx.x / WARP % ROW_WARPS);
        top = (BY_KEY ? number / heads_here : tiles - 1 - number / heads_here) * ROWS;
    }

    INLINE u32 kv_head() const { return BY_KEY ? head / args.parts : head / (args.heads / args.kv_heads); }
    INLINE u32 warp_top() const { return top + warp * WARP_ROWS; }
    INLINE u32 row(u32 block, u32 lower) const { return warp_top() + 16 * block + 8 * lower + lane() / 4; }
    INLINE u64 query_number(u32 query_head, u32 query) const { return ::query_number(args, entry, query_head, query); }

    // The columns that a row sees. Neither bound decreases from row to row. A row past the end is never written, and
    // passes for the last.
    INLINE Range seen_by(u32 row) const {
        row = min(row, rows - 1);
        return RANGED ? global(BY_KEY ? args.seers : args.ranges)[(u64)entry * rows + row] : plainly_seen_by(row, cols);
    }

    INLINE Tile own_tile(u32 number) const {
        return {shared_start() + number * TILE_BYTES + (number < OVERLAID_TILES ? 0 : SWEPT_BYTES - OVERLAID_TILES * TILE_BYTES)};
    }
    INLINE Tile warp_tile(u32 number) const { return own_tile(number).below(warp * WARP_ROWS).sliced(slice); }

    // Where a warp on the same rows leaves a thread's four scores of an eighth. All warps hold their scores alike, so
    // each lane passes its own to the same lane, and a warp's accesses are consecutive.
    INLINE float4& left_by(u32 of_team, u32 of_slice, u32 block, u32 eighth) const {
        const u32 number = (((of_team * SLICES + of_slice) * ROW_WARPS + warp) * BLOCKS + block) * (SPAN / 8) + eighth;
        return shared_at<float4>(own_tile(OWN_TILES).start + (number * WARP + lane()) * sizeof(float4));
    }

    // Turns dot products over the warp's slice into those over the whole head. A sum of two terms is the same in either
    // order, so both warps get the same bits, and all that follows from them.
    INLINE void join_slices(Scores& scores) const {
        if (SLICES == 1) return;
        EACH(block, BLOCKS) EACH(eighth, SPAN / 8) {
            const float* own = scores[block][eighth];
            left_by(team, slice, block, eighth) = make_float4(own[0], own[1], own[2], own[3]);
        }
        __syncthreads();
        EACH(block, BLOCKS) EACH(eighth, SPAN / 8) {
            const float4 other = left_by(team, slice ^ 1, block, eighth);
            float* own = scores[block][eighth];
            own[0] += other.x, own[1] += other.y, own[2] += other.z, own[3] += other.w;
        }
        // Neither may leave its next scores before the other has read these.
        __syncthreads();
    }

    INLINE void fetch_own(u32 number, const Heads& from) const {
        own_tile(number).fetch<ROWS>(from.at(entry, BY_KEY ? kv_head() : head, top), from.position_stride, rows - top);
    }

    // Calls `begin` once the own tiles are in, and then `work` on each span that a row of the warp sees. The flag that it
    // gets tells whether the span also has columns that some row does not see, so that all others pay for no mask.
    template <class Begin, class Work> INLINE void sweep(Begin begin, Work work) const {
        const i32 start = same_in_warp(seen_by(top).start), end = same_in_warp(seen_by(top + ROWS - 1).end);
        // Warps that share rows meet at a barrier within `work`, so there the block's rows decide for all its warps.
        constexpr bool IS_ALONE = TEAMS * SLICES == 1;
        const u32 first_row = IS_ALONE ? warp_top() : top, last_row = first_row + (IS_ALONE ? WARP_ROWS : ROWS) - 1;
        const Range highest = same_in_warp(seen_by(first_row)), lowest = same_in_warp(seen_by(last_row));
        const u32 swept_heads = BY_KEY ? args.heads / (args.kv_heads * args.parts) : 1;
        const u32 first_head = head * swept_heads, end_head = start < end ? first_head + swept_heads : first_head;
        const Heads &first = BY_KEY ? args.q : args.k, &second = BY_KEY ? args.d_output : args.v;
        const u32 stages = shared_start(), shared_head = kv_head();

        // Columns from `end` on become zeros, whatever the tensors hold there.
        const auto fetch = [&](u32 stage, u32 query_head, i32 col) INLINED {
            const Tile tile = {stages + stage * STAGE_BYTES};
            const u32 from_head = BY_KEY ? query_head : shared_head;
            tile.fetch<COLS>(first.at(entry, from_head, 0) + col * FIRST_STRIDE, FIRST_STRIDE, end - col);
            tile.below(COLS).fetch<COLS>(second.at(entry, from_head, 0) + col * SECOND_STRIDE, SECOND_STRIDE, end - col);
            if (BY_KEY && threadIdx.x < COLS) {
                const u32 query = col + threadIdx.x, to = tile.below(2 * COLS).start + threadIdx.x * sizeof(Terms);
                copy_or_clear<sizeof(Terms)>(to, global(args.terms) + query_number(query_head, query), query < end);
            }
        };
        u32 stage = 0, query_head = first_head;
        i32 col = start;
        // Every warp must have the overlaid tiles in its registers before the first stage overwrites them.
        if (OVERLAID_TILES > 0) {
            finish_copies();
            __syncthreads();
            begin();
            __syncthreads();
        }
        if (query_head < end_head) fetch(0, query_head, col);
        // A thread waits only for its own copies, so the barrier behind that is what makes a tile whole.
        finish_copies();
        __syncthreads();
        if (OVERLAID_TILES == 0) begin();
        while (query_head < end_head) {
            const bool ends_head = col + (i32)COLS >= end;
            const u32 next_head = query_head + ends_head;
            const i32 next_col = ends_head ? start : col + COLS;
            // No warp still reads the other stage: all have passed the barrier since they worked on it.
            if (STAGES == 2 && next_head < end_head) fetch(stage ^ 1, next_head, next_col);
            _Pragma("unroll 1") for (u32 offset = 0; offset < COLS; offset += SPAN) {
                const i32 left = col + offset, right = left + SPAN;
                // No bound decreases. So some row may see a column only between the highest row's start and the
                // lowest's end, and all rows see those between the lowest's start and the highest's end.
                if (right <= highest.start || left >= lowest.end || first_row >= rows) continue;
                const Tile whole = {stages + stage * STAGE_BYTES}, tile = whole.sliced(slice);
                const u32 terms = whole.below(2 * COLS).start + offset * sizeof(Terms);
                const Span span = {{tile.below(offset), tile.below(COLS + offset)}, terms, query_head, (u32)left};
                if (left >= lowest.start && right <= highest.end) work(span, false); else work(span, true);
            }
            if (STAGES == 1 && next_head < end_head) {
                // The slowest warp must be done with the one stage before it is overwritten.
                __syncthreads();
                fetch(0, next_head, next_col);
            }
            finish_copies();
            __syncthreads();
            stage ^= STAGES - 1, query_head = next_head, col = next_col;
        }
    }

    // Replaces the values of the columns that their rows do not see.
    INLINE void hide_unseen(Scores& values, const Span& span, float hidden) const {
        EACH_ROW(block, lower) {
            const Range seen = seen_by(row(block, lower));
            // The bounds count from the thread's first column, so each test below is against a constant.
            const i32 start = seen.start - span.col(0, 0), end = seen.end - span.col(0, 0);
            EACH(eighth, SPAN / 8) EACH(i, 2) {
                const bool is_early = (RANGED || (CAUSAL && BY_KEY)) && 8 * eighth + i < start;
                if (is_early || 8 * eighth + i >= end) values[block][eighth][2 * lower + i] = hidden;
            }
        }
    }

    INLINE bool keeps(u64 dropout_key, const Span& span, u32 block, u32 eighth, u32 i) const {
        return is_kept(args, dropout_key, entry, span.head, row(block, i / 2), span.col(eighth, i));
    }

    // Rounds the warp's sums and writes them. A thread holds only four bytes in a row, so they go by way of the warp's
    // part of its team's own tile, which no other warp reads, and leave as whole lines.
    INLINE void write(const Vectors& sums, const Heads& to) const {
        const Tile tile = warp_tile(team);
        __syncwarp();
        EACH_ROW(block, lower) EACH(number, SLICE_SIZE / 8) {
            const float* two = sums[block][number] + 2 * lower;
            // The swizzle gives each of eight rows four banks of its own, and the four threads of a row one each.
            shared_at<u32>(tile.below(16 * block + 8 * lower).chunk(lane() / 4, number) + lane() % 4 * 4) = pair_of(two[0], two[1]);
        }
        __syncwarp();
        u16* const vectors = to.at(entry, BY_KEY ? kv_head() : head, warp_top()) + slice * SLICE_SIZE;
        EACH(i, WARP_ROWS / 4) EACH(line, SLICE_BYTES / 128) {
            const u32 row = 4 * i + lane() / 8, number = 8 * line + lane() % 8;
            if (warp_top() + row < rows && 8 * number < SLICE_SIZE) {
                *(Words<16>*)(vectors + row * to.position_stride + 8 * number) = shared_at<Words<16>>(tile.chunk(row, number));
            }
        }
    }
};

// A warp's rows of an own tile. If they are HELD in registers, they are read from shared memory only once.
template <bool HELD> struct OwnRows {
    Tile tile;
    u32 held[HELD ? STEPS : 1][BLOCKS][4];

    INLINE void hold() {
        if (HELD) EACH(step, STEPS) EACH(block, BLOCKS) tile.load_rows(held[step][block], block, step);
    }

    // The dot product of each row with each of the span's vectors. One load of those serves all of the warp's blocks,
    // which matters because shared memory, not the tensor cores, limits a warp of 16 rows.
    INLINE void pair_up(Scores& scores, Tile swept) const {
        EACH_SCORE(block, eighth, i) scores[block][eighth][i] = 0.0f;
        EACH(step, STEPS) {
            u32 loaded[BLOCKS][4], b[4];
            if (!HELD) EACH(block, BLOCKS) tile.load_rows(loaded[block], block, step);
            EACH(sixteen, SPAN / 16) {
                swept.load_columns(b, sixteen, step);
                EACH(block, BLOCKS) EACH(i, 2) {
                    add_product(scores[block][2 * sixteen + i], HELD ? held[HELD ? step : 0][block] : loaded[block], b + 2 * i);
                }
            }
        }
    }
};

// Adds the span's vectors to each row's sum, under these weights.
INLINE void add_weighted(Vectors& sums, const Scores& weights, Tile swept) {
    EACH(sixteen, SPAN / 16) {
        u32 a[BLOCKS][4], b[4];
        EACH(block, BLOCKS) EACH(i, 4) {
            // The upper and lower rows of two eighths are the four words of a left factor.
            const float* two = weights[block][2 * sixteen + i / 2] + i % 2 * 2;
            a[block][i] = pair_of(two[0], two[1]);
        }
        EACH(step, STEPS) {
            swept.load_terms(b, sixteen, step);
            EACH(block, BLOCKS) EACH(i, 2) add_product(sums[block][2 * step + i], a[block], b + 2 * i);
        }
    }
}

INLINE void scale_row(Vectors& sums, u32 block, u32 lower, float factor) {
    EACH(number, 2 * STEPS) EACH(i, 2) sums[block][number][2 * lower + i] *= factor;
}
