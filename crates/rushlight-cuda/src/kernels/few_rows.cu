// Products of few rows and a weight [outputs, inputs], which are bound by reading the weight once.
//
// Each product is a struct P of constants. A warp takes P::TILES tiles of 8 outputs, straight from memory into the right
// factors of `add_product`, and the rows are the left one. P::SPLIT warps share their tiles and take turns along the inputs,
// a ROUND at a time.
//
// A sum does not care in which order its terms lie, if both factors agree. So of each 32 inputs, the thread `lane % 4`
// takes 8 neighbours, which is one load of 16 bytes, and not the scattered pairs that the instruction's layout names.

constexpr u32 WARPS = THREADS / WARP;
// A block of a weight in four bits, and two loads of a dense one.
constexpr u32 UNIT = 64;
constexpr u32 ROUND = 4 * UNIT;

struct Addresses {
    const void *input, *weight, *bias, *addend;
    void* output;
    const float *meanings, *scales;
    const u8* scale_codes;
    const float* scale_meanings;
};

// The caches drop these first (cs), and so keep the rows.
INLINE void load_once(Words<16>& to, const void* from) {
    asm volatile("ld.global.cs.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to.word[0]), "=r"(to.word[1]), "=r"(to.word[2]), "=r"(to.word[3]) : "l"(from));
}

INLINE void load_once(Words<8>& to, const void* from) {
    asm volatile("ld.global.cs.L2::128B.v2.u32 {%0, %1}, [%2];" : "=r"(to.word[0]), "=r"(to.word[1]) : "l"(from));
}

template <class P> INLINE bool is_input(u32 input) { return P::INPUTS % ROUND == 0 || input < P::INPUTS; }

template <class P> INLINE float block_scale(const Addresses& at, u64 block) {
    if constexpr (P::SCALE_GROUP == 0) return global(at.scales)[block];
    else return multiply(global(at.scale_meanings)[global(at.scale_codes)[block]], global(at.scales)[block / P::SCALE_GROUP]) + global(at.scale_meanings)[256];
}

// A thread's share of one output's weights in the round from `first`. `half` counts runs of 32 inputs.
template <class P> struct Dense {
    Words<16> loaded[8];

    INLINE void load(const Addresses& at, u32 output, u32 first) {
        const u32 own = first + threadIdx.x % 4 * 8;
        EACH(half, 8) {
            loaded[half] = {};
            if (is_input<P>(own + 32 * half)) load_once(loaded[half], (const u16*)at.weight + output * P::WEIGHT_PITCH + own + 32 * half);
        }
    }

    INLINE Words<16> factors(int half, const float*) const { return loaded[half]; }
};

// The high bits of a thread's 8 bytes are its inputs in a block's first half, and the low bits those in the second.
template <class P> struct Packed {
    Words<8> codes[4];
    // Each of the four threads works out the scale of one of the round's blocks.
    float scale;

    INLINE void load(const Addresses& at, u32 output, u32 first) {
        const u64 block = ((u64)output * P::INPUTS + first) / UNIT;
        EACH(i, 4) {
            codes[i] = {};
            if (is_input<P>(first + i * UNIT)) load_once(codes[i], (const Words<8>*)at.weight + (block + i) * 4 + threadIdx.x % 4);
        }
        scale = is_input<P>(first + threadIdx.x % 4 * UNIT) ? block_scale<P>(at, block + threadIdx.x % 4) : 0.0f;
    }

    INLINE Words<16> factors(int half, const float* meanings) const {
        // The shuffle stays within the four threads of an output, and asks the one that has this block's scale.
        const float own = __shfl_sync(WHOLE_WARP, scale, half / 2, 4);
        return decode_eight<typename P::Stored>(codes[half / 2], half % 2, meanings, own);
    }
};

template <class P> INLINE void store_sum(const Addresses& at, u32 row, u32 output, float sum) {
    typedef typename P::Output Output;
    typedef typename Output::Bits Bits;
    if (P::HAS_BIAS) sum += Output::widen(global((const Bits*)at.bias)[output]);
    if (P::HAS_ADDEND) sum += Output::widen(global((const Bits*)at.addend)[row * P::ADDEND_PITCH + output]);
    global((Bits*)at.output)[row * P::OUTPUT_PITCH + output] = Output::narrow(sum);
}

template <class P, class Weights> INLINE void on_tensor_cores(const Addresses& at, u32 block) {
    constexpr u32 ROW_TILES = (P::ROWS + 15) / 16, OF_WARP = 8 * P::TILES, OF_BLOCK = WARPS / P::SPLIT * OF_WARP;
    // In the instruction's layout, `quad` is a thread's row of the left factor and its output in the right one.
    const u32 warp = threadIdx.x / WARP, quad = threadIdx.x % WARP / 4, member = threadIdx.x % 4;
    let_next_start();
    Weights weights[P::TILES];
    // Past the last output it repeats that one, and nothing is stored.
    const auto load = [&](u32 first) {
        EACH(tile, P::TILES) weights[tile].load(at, min(block * OF_BLOCK + warp / P::SPLIT * OF_WARP + 8 * tile + quad, P::OUTPUTS - 1), first);
    };
    // Weights that no step of the plan writes need not wait, so the memory stays busy while the earlier kernels end.
    const u32 start = warp % P::SPLIT * ROUND;
    if (P::IS_SETTLED) load(start);
    await_earlier();
    if (!P::IS_SETTLED) load(start);
    __shared__ float meanings[16];
    if constexpr (P::IS_PACKED) {
        if (threadIdx.x < 16) meanings[threadIdx.x] = global(at.meanings)[threadIdx.x];
        __syncthreads();
    }

    float sums[ROW_TILES][P::TILES][4] = {};
    for (u32 first = start; first < P::INPUTS; first += P::SPLIT * ROUND) {
        EACH(half, 8) {
            Words<16> rows[2 * ROW_TILES] = {};
            const u32 input = first + 32 * half + 8 * member;
            EACH(i, 2 * ROW_TILES) if (8 * i + quad < P::ROWS && is_input<P>(input)) {
                rows[i] = *(const Words<16>*)(global((const u16*)at.input) + (8 * i + quad) * P::INPUT_PITCH + input);
            }
            EACH(tile, P::TILES) {
                const Words<16> b = weights[tile].factors(half, meanings);
                EACH(r, ROW_TILES) EACH(i, 2) {
                    // A product takes four of the thread's eight inputs, from its upper row and its lower one.
                    const u32 *upper = rows[2 * r].word + 2 * i, *lower = rows[2 * r + 1].word + 2 * i;
                    const u32 a[4] = {upper[0], lower[0], upper[1], lower[1]};
                    add_product(sums[r][tile], a, b.word + 2 * i);
                }
            }
        }
        if (P::INPUTS > P::SPLIT * ROUND && first + P::SPLIT * ROUND < P::INPUTS) load(first + P::SPLIT * ROUND);
    }

    // The warps that have shared the inputs add up their sums here, in a fixed order.
    extern __shared__ float shared[];
    const auto of_warps = (float (*)[P::ROWS][OF_WARP])shared;
    EACH(r, ROW_TILES) EACH(tile, P::TILES) EACH(i, 4) {
        const u32 row = 16 * r + i / 2 * 8 + quad;
        if (row < P::ROWS) of_warps[warp][row][8 * tile + 2 * member + i % 2] = sums[r][tile][i];
    }
    __syncthreads();
    for (u32 own = threadIdx.x; own < P::ROWS * OF_BLOCK; own += THREADS) {
        const u32 row = own / OF_BLOCK, column = own % OF_BLOCK;
        float sum = 0.0f;
        EACH(i, P::SPLIT) sum += of_warps[column / OF_WARP * P::SPLIT + i][row][column % OF_WARP];
        if (block * OF_BLOCK + column < P::OUTPUTS) store_sum<P>(at, row, block * OF_BLOCK + column, sum);
    }
}

// For a weight in four bits and a type that the tensor cores lack. A warp takes one output, and a lane a byte of each block.
template <class P> INLINE void on_plain_cores(const Addresses& at, u32 block) {
    typedef typename P::Output T;
    let_next_start();
    await_earlier();
    const u32 output = block * WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (output >= P::OUTPUTS) return;
    float sums[P::ROWS] = {};
#pragma unroll 4
    for (u32 first = 0; first < P::INPUTS; first += UNIT) {
        const u64 number = ((u64)output * P::INPUTS + first) / UNIT;
        const u32 byte = global((const u8*)at.weight)[number * WARP + lane];
        const float scale = block_scale<P>(at, number);
        EACH(half, 2) {
            const float weight = round_to<T>(round_to<typename P::Stored>(multiply(global(at.meanings)[half == 0 ? byte >> 4 : byte & 15], scale)));
            EACH(row, P::ROWS) sums[row] += weight * T::widen(global((const typename T::Bits*)at.input)[row * P::INPUT_PITCH + first + 32 * half + lane]);
        }
    }
    EACH(row, P::ROWS) {
        EACH(bit, 5) sums[row] += __shfl_xor_sync(WHOLE_WARP, sums[row], 1 << bit);
        if (lane == 0) store_sum<P>(at, row, output, sums[row]);
    }
}

$products
struct Table { Addresses of[$count]; };

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) $name(const Table table) {
$calls}
