// What the forward kernel and the gradient's kernels share on Hopper.
//
// A warpgroup owns 64 rows of one head, and sweeps over the columns that they see, SPAN at a time. The rows are queries
// and the columns keys, or the other way round (BY_KEY). Each warpgroup alone sums the floats that it writes, so every run
// gives the same bits and no score reaches memory. A thread block has GROUPS of them, which share the swept tiles, and
// one more that fetches. It stays on its multiprocessor and works through many blocks of rows.
//
// The copy engine cuts a head into boxes of 64 elements, and fills what lies past the head or the tensor with zeros.
constexpr u32 BOXES = (HEAD_SIZE + 63) / 64, BOX_BYTES = 64 * LINE, TILE_BYTES = BOXES * BOX_BYTES;
constexpr u32 SWEPT_BOX_BYTES = SPAN * LINE, SWEPT_BYTES = BOXES * SWEPT_BOX_BYTES;
constexpr u32 SLOT_BYTES = GROUPS * OWN_TILES * TILE_BYTES, RECORD_BYTES = RANGED ? sizeof(Record) : 0;
constexpr u32 TERMS_BYTES = BY_KEY ? SPAN * sizeof(Terms) : 0, SLOPES_BYTES = WITH_DQ ? BLOCK_ROWS * LINE : 0;

// A thread's share of a vector for each of its warpgroup's rows.
typedef float Vectors[32 * BOXES];

struct Maps {
    TensorMap q, k, v, output, d_output;
    INLINE const TensorMap& own(u32 tile) const { return BY_KEY ? (tile ? v : k) : tile == 0 ? q : tile == 1 ? d_output : output; }
    INLINE const TensorMap& swept(u32 tile) const { return BY_KEY ? (tile ? d_output : q) : tile ? v : k; }
};

// Where a block of rows lies. `head` counts key heads times their parts if BY_KEY.
struct alignas(16) Place { u32 entry, head, kv_head, top; };
// The top of the block after the last.
constexpr u32 NOWHERE = ~0u;

INLINE u32 rows_of(const Arguments& args) { return BY_KEY ? args.keys : args.queries; }
INLINE u32 cols_of(const Arguments& args) { return BY_KEY ? args.queries : args.keys; }
// With several parts, each sweeps some of the query heads of a key head.
INLINE u32 own_heads(const Arguments& args) { return BY_KEY ? args.kv_heads * args.parts : args.heads; }
INLINE u32 swept_heads(const Arguments& args) { return BY_KEY ? args.heads / own_heads(args) : 1; }

// A ring of SLOTS for the own tiles with their record and place, one of STAGES for two swept tiles and their terms, and
// one of two for the slopes of `shares.cuh`.
struct Memory {
    // The swizzle repeats every 1024 bytes.
    u32 start = (shared_start() + 1023) & ~1023u;
    INLINE u32 own(u32 slot, u32 group, u32 tile) const { return start + slot * SLOT_BYTES + (group * OWN_TILES + tile) * TILE_BYTES; }
    INLINE u32 swept(u32 stage, u32 tile) const { return own(SLOTS, 0, 0) + (2 * stage + tile) * SWEPT_BYTES; }
    INLINE u32 slopes(u32 stage) const { return swept(STAGES, 0) + stage * SLOPES_BYTES; }
    INLINE u32 terms(u32 stage) const { return slopes(2) + stage * TERMS_BYTES; }
    INLINE u32 record(u32 slot) const { return terms(STAGES) + slot * RECORD_BYTES; }
    // The slot's own place, and then that of the next block.
    INLINE u32 place(u32 slot, bool is_next) const { return record(SLOTS) + (2 * slot + is_next) * sizeof(Place); }
    INLINE u32 filled(u32 stage) const { return place(SLOTS, false) + 8 * stage; }
    INLINE u32 slot_filled(u32 slot) const { return filled(STAGES + slot); }
    INLINE u32 emptied(u32 stage) const { return slot_filled(SLOTS + stage); }
    INLINE u32 slot_emptied(u32 slot) const { return emptied(STAGES + slot); }
    INLINE u32 left(u32 stage) const { return slot_emptied(SLOTS + stage); }
};

// The blocks of rows that a thread block works through. Only the fetching thread follows this: it runs ahead, so its
// divisions hold nobody up, and it leaves each place with the slot.
//
// Under ranges, the thread blocks take the sorted records in rounds, forwards and backwards in turn, which evens out
// their work. A causal sweep grows with its row, so there a piece of work is two blocks from opposite ends.
struct Blocks {
    const Arguments& args;
    u32 piece = blockIdx.x;
    bool is_second = false;

    INLINE u32 count() const { return blocks_of(rows_of(args)); }
    INLINE u32 pieces_of_head() const { return CAUSAL ? (count() + 1) / 2 : count(); }
    INLINE const Record* record() const { return records(args, BY_KEY) + piece / own_heads(args); }

    INLINE void advance() {
        if (RANGED) {
            // The next round, as far from its end as this piece is from its round's start.
            piece += 2 * (gridDim.x - piece % gridDim.x) - 1;
        } else {
            // Of an odd number of blocks, the middle one has no partner.
            is_second = CAUSAL && !is_second && 2 * (piece % pieces_of_head()) + 1 < count();
            if (!is_second) piece += gridDim.x;
        }
    }

    INLINE Place place() const {
        const u32 entry = piece / (own_heads(args) * pieces_of_head()), number = piece % pieces_of_head();
        if (entry >= args.batch) return {0, 0, 0, NOWHERE};
        const u32 head = (RANGED ? piece : piece / pieces_of_head()) % own_heads(args);
        const u32 top = RANGED ? record()->top : (is_second ? count() - 1 - number : number) * BLOCK_ROWS;
        return {entry, head, head / (BY_KEY ? args.parts : args.heads / args.kv_heads), top};
    }
};

// The columns that a block sweeps over. They start at a multiple of 64, as the stored terms do.
INLINE Range swept_by(Range first_row, Range last_row) {
    return first_row.start < last_row.end ? Range{first_row.start & ~63, last_row.end} : Range{0, 0};
}

// Calls `visit` with the query head and the first column of each span of a block.
//
// Totals of dq stay in the cache only if many thread blocks add to the same ones at about the same time. So there the
// heads go innermost, and every other block is swept backwards. Causal sweeps that start together then start at the same
// queries, and those that follow them catch up with each other.
template <class Visit> INLINE void each_span(const Arguments& args, u32 head, Range cols, bool is_odd_block, Visit visit) {
    const u32 first_head = head * swept_heads(args), end_head = first_head + swept_heads(args);
    if (WITH_DQ) {
        const i32 step = is_odd_block ? SPAN : -SPAN, first = is_odd_block ? cols.start : (cols.end - 1) & -SPAN;
        _Pragma("unroll 1") for (i32 col = first; cols.start <= col && col < cols.end; col += step) {
            _Pragma("unroll 1") for (u32 query_head = first_head; query_head < end_head; ++query_head) visit(query_head, col);
        }
    } else {
        _Pragma("unroll 1") for (u32 query_head = first_head; query_head < end_head; ++query_head) {
            _Pragma("unroll 1") for (i32 col = cols.start; col < cols.end; col += SPAN) visit(query_head, col);
        }
    }
}

INLINE void fetch_tile(u32 to, u32 box_bytes, const TensorMap& map, u32 position, u32 head, u32 entry, u32 barrier) {
    EACH(box, BOXES) copy_tile(to + box * box_bytes, map, 64 * box, position, head, entry, barrier);
}

INLINE void fetch(Memory memory, const Arguments& args, const Maps& maps) {
    Ring<SLOTS> slots;
    Ring<STAGES> ring;
    Blocks blocks = {args};
    for (Place next = blocks.place(); next.top != NOWHERE; slots.advance()) {
        const u32 entry = next.entry, head = next.head, kv_head = next.kv_head, top = next.top;
        const Record* const record = blocks.record();
        blocks.advance();
        next = blocks.place();
        const auto seen_by = [&](u32 line) INLINED {
            return RANGED ? record->seen[line] : plainly_seen_by(min(top + line, rows_of(args) - 1), cols_of(args));
        };
        const Range cols = swept_by(seen_by(0), seen_by(BLOCK_ROWS - 1));
        // A stage comes free before the slot does, so the first span sets out ahead of the block's own tiles.
        bool has_own = false;
        const auto fetch_own = [&]() INLINED {
            const u32 filled = memory.slot_filled(slots.stage);
            wait_for(memory.slot_emptied(slots.stage), slots.parity ^ 1);
            // The arrival behind these two stores publishes them with the tiles.
            shared_at<Place>(memory.place(slots.stage, false)) = {entry, head, kv_head, top};
            shared_at<Place>(memory.place(slots.stage, true)) = next;
            arrive_and_expect(filled, SLOT_BYTES + RECORD_BYTES);
            if (RANGED) copy_bytes(memory.record(slots.stage), record, RECORD_BYTES, filled);
            EACH(group, GROUPS) EACH(tile, OWN_TILES) {
                const u32 to = memory.own(slots.stage, group, tile);
                fetch_tile(to, BOX_BYTES, maps.own(tile), top + 64 * group, BY_KEY ? kv_head : head, entry, filled);
            }
            // With one slot, the next block's tiles cannot set out for it before this block is done.
            static_assert(!(PREFETCHES && BY_KEY), "only queries are prefetched");
            if (PREFETCHES && next.top != NOWHERE) EACH(group, GROUPS) EACH(tile, OWN_TILES) EACH(box, BOXES) {
                prefetch_tile(maps.own(tile), 64 * box, next.top + 64 * group, next.head, next.entry);
            }
            has_own = true;
        };
        each_span(args, head, cols, slots.parity, [&](u32 query_head, i32 col) INLINED {
            const u32 filled = memory.filled(ring.stage);
            wait_for(memory.emptied(ring.stage), ring.parity ^ 1);
            arrive_and_expect(filled, 2 * SWEPT_BYTES + TERMS_BYTES);
            EACH(tile, 2) EACH(half, SPAN / 64) {
                const u32 to = memory.swept(ring.stage, tile) + half * BOX_BYTES;
                fetch_tile(to, SWEPT_BOX_BYTES, maps.swept(tile), col + 64 * half, BY_KEY ? query_head : kv_head, entry, filled);
            }
            if (BY_KEY) copy_bytes(memory.terms(ring.stage), terms_at(args, entry, query_head, col), TERMS_BYTES, filled);
            if (!has_own) fetch_own();
            ring.advance();
        });
        if (!has_own) fetch_own();
    }
}

// WIDTH columns of a stage.
template <int COLUMNS> struct Span {
    static constexpr int WIDTH = COLUMNS;
    u32 query_head;
    i32 first;
    u32 tiles, terms;
    // The column of the thread's score `i`, whose row is `i / 2 % 2`.
    INLINE i32 col(u32 i) const { return first + i / 4 * 8 + lane() % 4 * 2 + i % 2; }
};

// A warpgroup that multiplies, on its way through the blocks.
struct Worker {
    Memory memory;
    u32 group;
    const Arguments& args;
    Ring<SLOTS> slots;
    Ring<STAGES> ring;
    // The block's, but for `top`, which is the warpgroup's own first row.
    Place place;
    bool is_last = false;
    // The columns that some of its rows see, and those that all do.
    Range by_some, by_all;

    // Two warpgroups take TURNS at starting a softmax, so that the products of one run beside the other's.
    // Each waits at a barrier of its own, 1 or 2, at which the other only arrives. Both must take a turn for every
    // span, even one that they do not see, or the other would wait for ever.
    INLINE void take_turn() const { if (TURNS) meet_at_barrier(1 + group, 2 * GROUP); }
    INLINE void pass_turn() const { if (TURNS) arrive_at_barrier(2 - group, 2 * GROUP); }

    // One lane arrives for its warp, once all lanes are done reading.
    INLINE void give_up(u32 barrier) const {
        __syncwarp();
        if (lane() == 0) arrive(barrier);
    }

    INLINE u32 own(u32 tile) const { return memory.own(slots.stage, group, tile); }
    // Each of the thread's two rows, among the warpgroup's and among all.
    static INLINE u32 line(u32 lower) { return threadIdx.x % GROUP / WARP * 16 + lane() / 4 + 8 * lower; }
    INLINE u32 row(u32 lower) const { return place.top + line(lower); }

    // `line` may reach back into the warpgroup before.
    INLINE Range seen_by(i32 line) const {
        if (RANGED) return shared_at<Record>(memory.record(slots.stage)).seen[(i32)(64 * group) + line];
        return plainly_seen_by(min(place.top + line, rows_of(args) - 1), cols_of(args));
    }

    // Until the sweep has ended.
    INLINE Place next_place() const { return shared_at<Place>(memory.place(slots.stage, true)); }

    INLINE void wait_for_block() {
        wait_for(memory.slot_filled(slots.stage), slots.parity);
        const Place own = shared_at<Place>(memory.place(slots.stage, false));
        place.entry = same_in_warp(own.entry), place.head = same_in_warp(own.head), place.kv_head = same_in_warp(own.kv_head);
        place.top = same_in_warp(own.top) + 64 * group;
        is_last = same_in_warp(next_place().top == NOWHERE);
        const Range first = same_in_warp(seen_by(0)), last = same_in_warp(seen_by(63));
        // No bound decreases, so the first and the last row tell both. A warpgroup past the end sees nothing.
        by_some = {first.start, place.top < rows_of(args) ? last.end : 0}, by_all = {last.start, first.end};
    }

    // Those of the whole block.
    INLINE Range swept_cols() const {
        const i32 block_top = -64 * (i32)group;
        return same_in_warp(swept_by(seen_by(block_top), seen_by(block_top + BLOCK_ROWS - 1)));
    }

    // Calls `work` on each span that a row sees, which must take one turn. For dq, both warpgroups take every span.
    template <class Work> INLINE void sweep(Work work) {
        const Range cols = swept_cols();
        const auto sees = [&](i32 col) { return WITH_DQ || (col + 64 > by_some.start && col < by_some.end); };
        each_span(args, place.head, cols, slots.parity, [&](u32 query_head, i32 col) INLINED {
            const u32 tiles = memory.swept(ring.stage, 0), terms = memory.terms(ring.stage);
            const bool sees_first = sees(col), sees_second = SPAN > 64 && sees(col + 64);
            wait_for(memory.filled(ring.stage), ring.parity);
            if (sees_first && sees_second) {
                work(Span<SPAN>{query_head, col, tiles, terms});
            } else if (sees_first || sees_second) {
                work(Span<64>{query_head, col + sees_second * 64, tiles + sees_second * BOX_BYTES, terms + sees_second * TERMS_BYTES / 2});
            } else {
                take_turn(), pass_turn();
            }
            give_up(memory.emptied(ring.stage));
            ring.advance();
        });
    }

    // Starts the dot product of each row of an own tile with each vector of the swept tile of that number.
    template <int WIDTH> INLINE void pair_up(float (&scores)[WIDTH / 2], u32 tile, const Span<WIDTH>& span) const {
        const u64 a = factor_at(own(0)) + tile * TILE_BYTES / 16, b = factor_at(span.tiles) + tile * SWEPT_BYTES / 16;
        EACH(i, (HEAD_SIZE + 15) / 16) {
            // Four steps of 16 elements go along a line, and the fifth starts the next box. The first overwrites the
            // scores.
            start_product<WIDTH, 0>(scores, a + i / 4 * BOX_BYTES / 16 + i % 4 * 2, b + i / 4 * SWEPT_BOX_BYTES / 16 + i % 4 * 2, i > 0);
        }
        end_products();
    }

    // Replaces the values of the columns that their rows do not see. Without ranges the keys' side needs no end: a query
    // past it has an infinite log-sum, and so no weight.
    template <int WIDTH> INLINE void hide_unseen(float (&values)[WIDTH / 2], const Span<WIDTH>& span, float hidden) const {
        constexpr bool STARTS = RANGED || (CAUSAL && BY_KEY), ENDS = RANGED || !BY_KEY;
        if (!(STARTS && span.first < by_all.start) && !(ENDS && span.first + WIDTH > by_all.end)) return;
        EACH(lower, 2) {
            const Range seen = seen_by(line(lower));
            // The bounds count from the thread's first column, so each test below is against a constant.
            const i32 start = seen.start - span.col(0), end = seen.end - span.col(0);
            EACH(eighth, WIDTH / 8) EACH(i, 2) {
                if ((STARTS && 8 * eighth + i < start) || (ENDS && 8 * eighth + i >= end)) values[4 * eighth + 2 * lower + i] = hidden;
            }
        }
    }

    // Writes the rows of `sums`, each times its factor. Neighbouring threads trade pairs, so that each store fills whole sectors.
    INLINE void write(const Vectors& sums, const float (&factors)[2], const Heads& to) const {
        // Of sixteen columns, a thread has a pair in the left eight and one in the right. The even thread of two takes
        // both left pairs and the odd one both right pairs, so four threads write 32 bytes in a row. A head may end
        // after the left eight.
        const bool is_odd = lane() % 2;
        const u32 element = is_odd * 8 + lane() % 4 / 2 * 4;
        EACH(lower, 2) {
            u16* const vector = to.at(place.entry, BY_KEY ? place.kv_head : place.head, row(lower)) + element;
            EACH(i, (HEAD_SIZE + 15) / 16) {
                const float *own = sums + 8 * i + 2 * lower, factor = factors[lower];
                const u32 left = pair_of(factor * own[0], factor * own[1]), right = pair_of(factor * own[4], factor * own[5]);
                const u32 traded = __shfl_xor_sync(WHOLE_WARP, is_odd ? left : right, 1);
                if (row(lower) < rows_of(args) && (16 * i + 16 <= HEAD_SIZE || !is_odd)) {
                    *(uint2*)(vector + 16 * i) = is_odd ? make_uint2(traded, right) : make_uint2(left, traded);
                }
            }
        }
    }
};

// Which of a thread's weights in a span dropout keeps. They depend on no product, so they are drawn while one runs.
template <int WIDTH> struct Kept {
    u32 bits[WIDTH / 64] = {};

    INLINE Kept(const Worker& worker, const Span<WIDTH>& span) {
        if (!DROPS) return;
        const u64 key = *worker.args.dropout_key;
        const u32 entry = worker.place.entry;
        EACH(i, WIDTH / 2) bits[i / 32] |= is_kept(worker.args, key, entry, span.query_head, worker.row(i / 2 % 2), span.col(i)) << i % 32;
        settle(bits);
    }

    INLINE float of(u32 i, float value) const { return !DROPS || bits[i / 32] >> i % 32 & 1 ? value : 0.0f; }
};

// Starts adding the vectors of a swept tile to each row's sum, under weights that have been rounded to pairs.
template <int WIDTH> INLINE void add_weighted(Vectors& sums, const u32 (&weights)[WIDTH / 4], u32 tile, const Span<WIDTH>& span) {
    const u64 swept = factor_at(span.tiles, SWEPT_BOX_BYTES) + tile * SWEPT_BYTES / 16;
    EACH(i, WIDTH / 16) {
        // Sixteen lines further on. One instruction takes at most two boxes.
        const u64 b = swept + i * LINE;
        EACH(two, BOXES / 2) start_adding_product<128>(sums + 64 * two, weights + 4 * i, b + two * 2 * SWEPT_BOX_BYTES / 16);
        if constexpr (BOXES % 2) start_adding_product<64>(sums + 32 * (BOXES - 1), weights + 4 * i, b + (BOXES - 1) * SWEPT_BOX_BYTES / 16);
    }
}

// Runs a kernel. Each warpgroup that multiplies calls `begin` once, and then `work` on each of its blocks.
template <class Begin, class Work> INLINE void run(const Arguments& args, const Maps& maps, Begin begin, Work work) {
    const Memory memory;
    if (threadIdx.x == 0) {
        // The slots' barriers lie behind the stages'. The fetching thread fills either, and each warp that multiplies
        // empties it.
        EACH(i, STAGES + SLOTS) start_barrier(memory.filled(i), 1), start_barrier(memory.emptied(i), 4 * GROUPS);
        if (WITH_DQ) EACH(i, 2) start_barrier(memory.left(i), 4 * GROUPS);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    const u32 group = same_in_warp(threadIdx.x / GROUP);
    // A lone warpgroup has all the registers that a thread can name from the start.
    if (group == GROUPS) {
        if (GROUPS > 1) take_registers<WITH_DQ ? 24 : GROUPS == 2 ? 40 : 32>();
        if (threadIdx.x % GROUP == 0) fetch(memory, args, maps);
    } else {
        if (GROUPS > 1) take_registers<WITH_DQ ? 240 : GROUPS == 2 ? 232 : 160>();
        Worker worker = {memory, group, args};
        begin();
        // This gives the first turn to warpgroup 0.
        if (group == 1) worker.pass_turn();
        for (; !worker.is_last; worker.slots.advance()) {
            worker.wait_for_block();
            work(worker);
        }
    }
}
