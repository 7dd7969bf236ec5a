// A block of keys' share of dq, which `fixed_point.cu` explains.
//
// Both warpgroups leave their slopes in shared memory, and each then multiplies all 128 keys for one box of the head. It
// does so one span later, so that neither has to wait for the other.
struct Shares {
    const Worker& worker;
    // Of the span whose slopes have been left and not yet multiplied.
    Totals* totals = nullptr;

    // Waits until both have left those slopes. Both are then done with the span before, whose buffer is the other one.
    // At stage 0, the stage before belongs to the lap before.
    INLINE void await_slopes(const Ring<2>& ring) const {
        if (totals) wait_for(worker.memory.left(ring.stage ^ 1), ring.parity ^ ring.stage ^ 1);
    }

    // A line has one key's slopes. A key past the end is zeros, but its weights may be infinite.
    INLINE void leave(u32 (&pairs)[16], const Ring<2>& ring) const {
        const u32 line = threadIdx.x / WARP * 16 + lane() % 16;
        if (worker.place.top + 64 > worker.args.keys) {
            EACH(i, 16) pairs[i] = worker.row(i % 2) < worker.args.keys ? pairs[i] : 0;
            settle(pairs);
        }
        EACH(block, 4) {
            const u32* const own = pairs + 4 * block;
            const u32 to = worker.memory.slopes(ring.stage) + line * LINE + ((2 * block + lane() / 16) ^ line % 8) * 16;
            store_block(to, {own[0], own[1], own[2], own[3]});
        }
        publish_to_products();
    }

    // The slopes lie by key, so they are taken transposed.
    INLINE void start(float (&sums)[32], const Ring<2>& ring) const {
        const u64 a = factor_at(worker.memory.slopes(ring.stage ^ 1));
        const u64 b = factor_at(worker.memory.own(0, 0, 0) + worker.group * BOX_BYTES);
        // Sixteen keys further on. After 64 come the other warpgroup's, behind the first one's values.
        EACH(i, 8) start_product<64, 1, 1>(sums, a + i * LINE, b + i / 4 * OWN_TILES * TILE_BYTES / 16 + i % 4 * LINE, i > 0);
        end_products();
    }

    // What takes the thread's sums to fixed point. They are loaded while the product runs.
    struct Factors {
        float of_queries[2];
        float4 of_keys[4];
    };

    INLINE Factors load_factors() const {
        Factors factors;
        const Peaks& peaks = peaks_of(worker.args, worker.place.entry, worker.place.kv_head);
        EACH(i, 4) factors.of_keys[i] = ((const float4*)peaks.key_factors)[16 * worker.group + lane() % 4 * 4 + i];
        EACH(lower, 2) factors.of_queries[lower] = totals ? totals->query_factors[Worker::line(lower)] : 0.0f;
        return factors;
    }

    // The product must have ended.
    INLINE void add_to_totals(float (&sums)[32], const Factors& factors) const {
        settle(sums);
        if (!totals) return;
        int2* const to = &totals->pairs[threadIdx.x / WARP][0][lane()];
        EACH(sixteen, 4) {
            const float4 four = factors.of_keys[sixteen];
            EACH(k, 4) {
                // Pairs lie in the upper and the lower row by turns, and two of them share their elements.
                const u32 pair = 4 * sixteen + k;
                const i32 low = __float2int_rn(sums[2 * pair] * (k < 2 ? four.x : four.z) * factors.of_queries[k % 2]);
                const i32 high = __float2int_rn(sums[2 * pair + 1] * (k < 2 ? four.y : four.w) * factors.of_queries[k % 2]);
                // One 64-bit addition serves both.
                asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(to + pair * WARP), "l"(((u64)high << 32) + (u64)(i64)low));
            }
        }
    }
};
