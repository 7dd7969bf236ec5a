// The tiles in shared memory that feed the products of one warp.

// Starts copying 16 or 8 bytes to shared memory, or zeros unless `is_real`. `finish_copies` waits for a thread's own.
template <int BYTES> INLINE void copy_or_clear(u32 to, const void* from, bool is_real) {
#if __CUDA_ARCH__ >= 800
    // Tiles pass by the L1 cache (cg), since a block reads each once. Narrower copies can only go through it (ca).
    if constexpr (BYTES == 16) {
        asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
                     ::"r"(to), "l"(from), "r"((u32)is_real) : "memory");
    } else {
        asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 8, p; }"
                     ::"r"(to), "l"(from), "r"((u32)is_real) : "memory");
    }
#else
    *(Words<BYTES>*)__cvta_shared_to_generic(to) = is_real ? *(const Words<BYTES>*)from : Words<BYTES>{};
#endif
}

// The part of a head that one warp works on, and that filled up with zeros to whole factors of 16.
constexpr u32 SLICE_SIZE = HEAD_SIZE / SLICES, STEPS = (SLICE_SIZE + 15) / 16;
// The bytes of a tile's row: whole lines of 128, each of which spans all 32 banks.
constexpr u32 PITCH = (HEAD_SIZE + 63) / 64 * 128, SLICE_BYTES = PITCH / SLICES;

// Vectors of a head in shared memory, one to a row, from an address that 128 divides.
//
// `ldmatrix` reads the same chunk of 16 bytes from eight rows at once, and stored plainly those would all lie in the
// same four banks. So chunk `c` of row `r` lies at chunk `c ^ r % 8`: the eight reads then cover every bank, and a line
// is still a line, which keeps the copies from global memory free of conflicts too.
struct Tile {
    u32 start;

    INLINE u32 chunk(u32 row, u32 number) const { return start + row * PITCH + (number ^ row % 8) * 16; }
    // `rows` is a multiple of 8, which leaves the swizzle as it is.
    INLINE Tile below(u32 rows) const { return {start + rows * PITCH}; }
    // A slice is whole lines, within which the swizzle stays.
    INLINE Tile sliced(u32 slice) const { return {start + slice * SLICE_BYTES}; }

    // Starts copying HEIGHT vectors, of which those from `count` on become zeros. Eight threads take one line.
    template <u32 HEIGHT> INLINE void fetch(const u16* from, u64 stride, u32 count) const {
        constexpr u32 AT_ONCE = THREADS / 8;
        // AT_ONCE is a multiple of 8, so all rows of a thread have the same swizzle, and one address serves them.
        const u32 row = threadIdx.x / 8, number = threadIdx.x % 8, to = chunk(row, number);
        from += row * stride + 8 * number;
        EACH(i, (HEIGHT + AT_ONCE - 1) / AT_ONCE) EACH(line, PITCH / 128) {
            const u32 element = 64 * line + 8 * number;
            const bool is_needed = (HEIGHT % AT_ONCE == 0 || i * AT_ONCE + row < HEIGHT) && (STEPS % 4 == 0 || element < 16 * STEPS);
            const bool is_real = i * AT_ONCE + row < count && (HEAD_SIZE % 16 == 0 || element < HEAD_SIZE);
            if (is_needed) copy_or_clear<16>(to + i * AT_ONCE * PITCH + 128 * line, from + i * AT_ONCE * stride + 64 * line, is_real);
        }
    }

    // Each lane names one row of one of the four 8 x 8 quarters of the 16 x 16 square at `block` and `step`. A step moves
    // on by two chunks, and the swizzle is an exclusive or, so four addresses and constant offsets reach all squares.
    INLINE u32 in_square(u32 row, u32 number, u32 block, u32 step) const {
        return (chunk(row, number) ^ step % 4 * 32) + step / 4 * 128 + 16 * block * PITCH;
    }

    // A left factor, whose rows are the tile's. The quarters go down first and then across.
    INLINE void load_rows(u32 (&a)[4], u32 block, u32 step) const {
        load_square<false>(a, in_square(lane() % 16, lane() / 16, block, step));
    }

    // Two right factors, whose columns are the tile's rows. The quarters go across first, so that each factor has two
    // neighbouring words.
    INLINE void load_columns(u32 (&b)[4], u32 block, u32 step) const {
        load_square<false>(b, in_square(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2, block, step));
    }

    // Two right factors, whose rows are the tile's. Their terms run down the tile, so the quarters go down first and
    // each is transposed.
    INLINE void load_terms(u32 (&b)[4], u32 block, u32 step) const {
        load_square<true>(b, in_square(lane() % 16, lane() / 16, block, step));
    }
};
