// Scales a bf16 matrix and rounds it to 8 bits. One that is in 8 bits already is only turned, and so is one whose writer
// has rounded it by the right guess.
//
// A block takes tiles of 128 x 128, and each thread a square of 8 x 8 in them.
constexpr u32 TILES_ACROSS = (LENGTH + TILE - 1) / TILE, TILES = (LINES + TILE - 1) / TILE * TILES_ACROSS;

struct Square {
    u64 line, start;
    INLINE Square(u32 tile) : line(tile / TILES_ACROSS * TILE + threadIdx.x / 16 * 8), start(tile % TILES_ACROSS * TILE + threadIdx.x % 16 * 8) {}
    INLINE bool exists() const { return (LINES % TILE == 0 || line < LINES) && (LENGTH % TILE == 0 || start < LENGTH); }
    INLINE void load(Words<16> (&lines)[8], const u16* __restrict__ from) const {
        EACH(i, 8) lines[i] = exists() ? *(const Words<16>*)(from + (line + i) * PITCH + start) : Words<16>{};
    }
    INLINE void load(u32 (&bytes)[8][2], const u8* from, u32 pitch) const {
        EACH(i, 8) {
            const Words<8> words = exists() ? *(const Words<8>*)(from + (line + i) * pitch + start) : Words<8>{};
            EACH(k, 2) bytes[i][k] = words.word[k];
        }
    }
};

// Magnitudes are ordered as their bits are, with NaN on top. The last tiles go first: they may still be in the cache.
extern "C" __global__ void __launch_bounds__(256) find_largest(const u16* __restrict__ from, u32* __restrict__ by_block) {
    u32 pair = 0;
    for (u32 done = blockIdx.x; done < TILES; done += PARTS) {
        Words<16> lines[8];
        Square(TILES - 1 - done).load(lines, from);
        // The mask drops both signs, and one instruction compares both halves of a word.
        EACH(i, 8) EACH(k, 4) pair = __vmaxu2(pair, lines[i].word[k] & 0x7fff7fffu);
    }
    __shared__ u32 by_warp[8];
    // A bf16 in the upper half of a word is the float of the same value.
    const u32 largest = __reduce_max_sync(WHOLE_WARP, max(pair << 16, pair & 0xffff0000u));
    if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = largest;
    __syncthreads();
    const u32 of_block = __reduce_max_sync(WHOLE_WARP, by_warp[threadIdx.x % 8]);
    if (threadIdx.x == 0) by_block[blockIdx.x] = of_block;
}

// What the matrix is multiplied by. Floats lose nothing by a scale that is a little too small, as long as few of them
// underflow, and a coarse one seldom changes from run to run. Gradients vary more, and have the range to spare.
INLINE float factor_for(const Words<16>* __restrict__ by_block) {
    // Each warp reads all the parts itself, so it needs no barrier.
    u32 largest = 0;
    EACH(i, PARTS / 4 / WARP) {
        const Words<16> parts = by_block[i * WARP + threadIdx.x % WARP];
        EACH(k, 4) largest = max(largest, parts.word[k]);
    }
    // The floor keeps the factor finite.
    const float range = maximum(__uint_as_float(__reduce_max_sync(WHOLE_WARP, largest)), 1e-30f);
    const float exact = (IS_E5M2 ? 57344.0f : 448.0f) / range;
    // An infinity or a NaN makes the scale one too, and so the whole product.
    if (!(exact > 0.0f)) return exact;
    const i32 exponent = (i32)(__float_as_uint(exact) >> 23) - 127;
    return __uint_as_float(((exponent & (IS_E5M2 ? ~3 : ~0)) + 127) << 23);
}

INLINE u32 narrow_pair(u32 pair, float factor) {
    return fp8_pair<IS_E5M2>(low_of(pair) * factor, high_of(pair) * factor);
}

// A thread turns its square in registers, and trades it for the one across the tile's diagonal.
INLINE void turn(const u32 (&bytes)[8][2], u32 number, u8* __restrict__ turned) {
    __shared__ Words<8> tile[TILE][16];
    const u32 down = threadIdx.x / 16, across = threadIdx.x % 16;
    EACH(i, 8) {
        // Each digit of a selector names one of the eight bytes of two words. This one puts byte `i % 4` of two lines
        // side by side, and 0x5410 joins two such pairs into four lines of column `i`.
        const u32 pick = i % 4 * 0x11 + 0x40;
        Words<8> column;
        EACH(k, 2) {
            const u32 upper = __byte_perm(bytes[4 * k][i / 4], bytes[4 * k + 1][i / 4], pick);
            column.word[k] = __byte_perm(upper, __byte_perm(bytes[4 * k + 2][i / 4], bytes[4 * k + 3][i / 4], pick), 0x5410);
        }
        // A row of `tile` spans all banks, and sixteen neighbouring threads differ only in `across`. Without the
        // exclusive or, they would all write to the same two banks.
        tile[across * 8 + i][down ^ across] = column;
    }
    __syncthreads();
    // `down` and `across` change roles, so that sixteen neighbouring threads write 128 bytes in a row.
    const u64 line = number / TILES_ACROSS * TILE + across * 8, start = number % TILES_ACROSS * TILE + down * 8;
    if (line < LINES && start < LENGTH) EACH(i, 8) *(Words<8>*)(turned + (start + i) * LINES + line) = tile[down * 8 + i][down ^ across];
}

extern "C" __global__ void __launch_bounds__(256) narrow(
    const void* __restrict__ from, const Words<16>* __restrict__ by_block, float* __restrict__ scale, u8* straight,
    u8* __restrict__ turned, const float* __restrict__ used_guess, float* __restrict__ next_guess) {
    float factor = IS_GUESSED ? factor_for(by_block) : 0.0f;
    const bool is_rounded = IS_GUESSED && factor == *used_guess;
    // Only after a guess are there fewer blocks than tiles.
    if (TURNED || !is_rounded) for (u32 done = blockIdx.x; done < TILES; done += IS_GUESSED ? gridDim.x : TILES) {
        // After the kernel that wrote the matrix, its last tiles may still be in the cache.
        const u32 number = FOLLOWS_WRITER ? TILES - 1 - done : done;
        const Square square(number);
        u32 bytes[8][2];
        if (!IS_WIDE) {
            square.load(bytes, (const u8*)from, PITCH);
        } else if (is_rounded) {
            square.load(bytes, straight, LENGTH);
        } else {
            Words<16> lines[8];
            square.load(lines, (const u16*)from);
            if (!IS_GUESSED) factor = factor_for(by_block);
            EACH(i, 8) EACH(k, 2) bytes[i][k] = narrow_pair(lines[i].word[2 * k], factor) | narrow_pair(lines[i].word[2 * k + 1], factor) << 16;
        }
        if (STRAIGHT && !is_rounded && square.exists()) EACH(i, 8) {
            *(Words<8>*)(straight + (square.line + i) * LENGTH + square.start) = {bytes[i][0], bytes[i][1]};
        }
        // The tile before must have left shared memory.
        if (TURNED && IS_GUESSED) __syncthreads();
        if (TURNED) turn(bytes, number, turned);
    }
    if (IS_WIDE && blockIdx.x == 0 && threadIdx.x == 0) {
        *scale = 1.0f / factor;
        if (IS_GUESSED) *next_guess = factor;
    }
}
