// Squares of 16 x 16 that a warp multiplies, and the tiles in shared memory that they come from. Ampere and later.

INLINE u32 lane() { return threadIdx.x % WARP; }
INLINE void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all of a thread's batches of copies but the latest few.
template <int PENDING> INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// A square of 16-bit floats, as a left factor or as two right ones. As a left one, it has the order of a `Square`.
struct alignas(16) Factor {
    u32 pairs[4];

    INLINE float operator[](int i) const { return T::widen(i % 2 == 0 ? pairs[i / 2] & 0xffff : pairs[i / 2] >> 16); }

    // Transposes each of its quarters, which makes a left factor the same matrix as right ones.
    INLINE Factor turned() const {
        Factor result;
        EACH(i, 4) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result.pairs[i]) : "r"(pairs[i]));
        return result;
    }
};

// A square of sums, of which a thread has eight. `warp_product.cuh` has their places.
struct Square {
    float sums[2][4] = {};

    static INLINE u32 row(int i) { return lane() / 4 + i / 2 % 2 * 8; }
    static INLINE u32 col(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }
    INLINE float& operator[](int i) { return sums[i / 4][i % 4]; }
    INLINE void add(const Factor& left, const Factor& right) { EACH(i, 2) add_product(sums[i], left.pairs, right.pairs + 2 * i); }
};

// The factor whose element `i` is `value(i)`.
template <class Value> INLINE Factor factor_of(Value value) {
    Factor result;
    EACH(i, 4) result.pairs[i] = pair_of(value(2 * i), value(2 * i + 1));
    return result;
}

INLINE Factor rounded(Square& square) { return factor_of([&](int i) { return square[i]; }); }

// Lines are 16 bytes longer than they need be, so that the eight that `ldmatrix` reads at once lie in different banks.
template <u32 HEIGHT, u32 WIDTH> struct alignas(16) Tile {
    u16 at[HEIGHT][WIDTH + 8];

    // Starts copying a matrix, in which all from `rows` and `cols` on becomes zeros. Rows are whole runs of 8.
    INLINE void fetch(const u16* from, u64 pitch, u32 rows = HEIGHT, u32 cols = WIDTH) {
        constexpr u32 RUNS = HEIGHT * WIDTH / 8;
        EACH(i, (RUNS + THREADS - 1) / THREADS) {
            const u32 run = i * THREADS + threadIdx.x, row = run / (WIDTH / 8), col = run % (WIDTH / 8) * 8;
            if (RUNS % THREADS == 0 || run < RUNS) {
                // Where `p` holds, the copy writes zeros and reads nothing, so its address may lie outside the matrix.
                asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
                             ::"r"(address(row, col)), "l"(from + row * pitch + col), "r"((u32)(row < rows && col < cols)) : "memory");
            }
        }
    }

    // Each takes the square at a row and a column of the tile. The name says which index of the factor the rows are.
    // The quarters of a left factor run through its rows first and then its terms. Those of two right ones run through
    // their terms first and then their columns.
    INLINE Factor left_by_rows(u32 row, u32 col) const { return load<false>(row + lane() % 16, col + lane() / 16 * 8); }
    INLINE Factor left_by_terms(u32 row, u32 col) const { return load<true>(row + lane() % 8 + lane() / 16 * 8, col + lane() / 8 % 2 * 8); }
    INLINE Factor right_by_columns(u32 row, u32 col) const { return load<false>(row + lane() % 8 + lane() / 16 * 8, col + lane() / 8 % 2 * 8); }
    INLINE Factor right_by_terms(u32 row, u32 col) const { return load<true>(row + lane() % 16, col + lane() / 16 * 8); }

    // The reverse of `left_by_rows`, and of `left_by_terms`.
    INLINE void put(u32 row, u32 col, const Factor& factor) {
        EACH(i, 4) *(u32*)&at[row + Square::row(2 * i)][col + Square::col(2 * i)] = factor.pairs[i];
    }
    INLINE void put_turned(u32 row, u32 col, const Factor& factor) {
        const Factor own = factor.turned();
        // Transposing the whole square also swaps the two quarters off its diagonal.
        put(row, col, {own.pairs[0], own.pairs[2], own.pairs[1], own.pairs[3]});
    }

    INLINE Words<16>& run(u32 row, u32 col) { return *(Words<16>*)&at[row][col]; }
    INLINE u32 address(u32 row, u32 col) const { return (u32)__cvta_generic_to_shared(&at[row][col]); }

    template <bool TRANSPOSES> INLINE Factor load(u32 row, u32 col) const {
        Factor factor;
        load_square<TRANSPOSES>(factor.pairs, address(row, col));
        return factor;
    }
};
