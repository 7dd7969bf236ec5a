// The gated delta rule by chunks of 64 tokens, in which it is a few matrix products (Yang, Kautz and Hatamizadeh, 2024).
//
// With the state H before a chunk, and a row of Q, K and V for each of its tokens:
//
//     U  = T (β ⊙ (V - a ⊙ K H))      what the tokens write, where T = (I + L)⁻¹ and L = β ⊙ K Kᵀ ⊙ D below the diagonal
//     O  = a ⊙ Q H + P U              where P = Q Kᵀ ⊙ D
//     H' = a_last H + Kᵀ (z ⊙ U)
//
// D is how much of token j's writing is left at token i, `a` the same for H, and `z` the last row of D. Chunks take no
// heed of rows: where one starts between the two, these factors are exactly 0.

constexpr u32 CHUNK = 64, CHUNKS = (TOKENS + CHUNK - 1) / CHUNK;
// The squares along the tokens of a chunk, a key and a value.
constexpr u32 ALONG = CHUNK / 16, OF_KEY = KEY_SIZE / 16, OF_VALUE = VALUE_SIZE / 16;
constexpr u64 KEY_PITCH = KEY_HEADS * KEY_SIZE, VALUE_PITCH = HEADS * VALUE_SIZE;

struct alignas(16) Gates {
    // The sum of the log decays since the start of the chunk or of the row, and the rows that have started in the chunk.
    float decayed[CHUNK];
    u32 row[CHUNK];
    float a[CHUNK], z[CHUNK], beta[CHUNK];

    INLINE float between(u32 later, u32 earlier) const {
        return earlier <= later && row[earlier] == row[later] ? quick_exp(decayed[later] - decayed[earlier]) : 0.0f;
    }

    INLINE void fetch(const Gates& from) {
        for (u32 i = threadIdx.x; i < sizeof(Gates) / 16; i += THREADS) start_copy((Words<16>*)this + i, (const Words<16>*)&from + i);
    }
};

// What does not depend on the state, for one chunk and head. Squares above the diagonal are never used.
struct Prepared {
    u16 inverse[CHUNK * CHUNK], scores[CHUNK * CHUNK];
    Gates gates;
};

// A state's transpose as right factors, in the order in which a warp loads them.
typedef Factor State[OF_VALUE][OF_KEY][WARP];

struct Arguments {
    const u16 *queries, *keys, *values;
    const float *decays, *strengths;
    const bool* starts;
    const u16* output_grad;
    u16 *output, *queries_grad, *keys_grad, *values_grad;
    float *decays_grad, *strengths_grad;
    // The workspace. For the gradient it has H, the gradient of H', U, and the gradient of what T multiplies.
    Prepared* prepared;
    State *states, *states_grad;
    u16 *written, *written_grad;
};

// A chunk of the block's head.
struct Chunk {
    u32 number;

    INLINE u32 tokens() const { return min(CHUNK, TOKENS - number * CHUNK); }
    INLINE u64 record() const { return (u64)blockIdx.y * CHUNKS + number; }
    INLINE u64 gate(u32 token) const { return ((u64)number * CHUNK + token) * HEADS + blockIdx.y; }
    INLINE u64 keys() const { return (u64)number * CHUNK * KEY_PITCH + blockIdx.y / (HEADS / KEY_HEADS) * KEY_SIZE; }
    INLINE u64 values() const { return gate(0) * VALUE_SIZE; }
};

typedef Tile<CHUNK, KEY_SIZE> Keys;
