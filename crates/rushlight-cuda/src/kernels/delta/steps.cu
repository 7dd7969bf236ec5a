// The gated delta rule from kept states, a token at a time. A thread holds one column of the state of one head and piece.
// The tokens come through shared memory in batches, so that few of them wait for a load.
typedef typename T::Bits Bits;

struct Arguments {
    const Bits *queries, *keys, *values;
    const float *decays, *strengths;
    const i32 *ends, *slots;
    const float* cache;
    Bits* output;
    float* states;
};

extern "C" __global__ void __launch_bounds__(THREADS) $name(const Arguments at) {
    __shared__ __align__(16) float queries[BATCH][KEY_SIZE], keys[BATCH][KEY_SIZE], values[BATCH][THREADS], gates[BATCH][2];
    const u32 piece = blockIdx.x / HEADS, head = blockIdx.x % HEADS, column = blockIdx.y * THREADS + threadIdx.x;
    const bool is_real = column < VALUE_SIZE;
    const u32 start = piece == 0 ? 0 : min((u32)at.ends[piece - 1], TOKENS), end = max(start, min((u32)at.ends[piece], TOKENS));
    const i32 slot = at.slots[piece];
    const auto place = [&](u64 number, u32 line) { return ((number * HEADS + head) * KEY_SIZE + line) * VALUE_SIZE + column; };
    float state[KEY_SIZE];
    EACH(line, KEY_SIZE) state[line] = slot >= 0 && is_real ? at.cache[place(slot, line)] : 0.0f;
    for (u64 first = start; first < end; first += BATCH) {
        const u32 count = min(BATCH, end - (u32)first);
        // No thread may overwrite the batch before while another still reads it.
        __syncthreads();
        EACH(i, BATCH) if (i < count) {
            const u64 own = (first + i) * HEADS + head, shared = (first + i) * KEY_HEADS + head / (HEADS / KEY_HEADS);
            for (u32 line = threadIdx.x; line < KEY_SIZE; line += THREADS) {
                queries[i][line] = T::widen(at.queries[shared * KEY_SIZE + line]), keys[i][line] = T::widen(at.keys[shared * KEY_SIZE + line]);
            }
            values[i][threadIdx.x] = is_real ? T::widen(at.values[own * VALUE_SIZE + column]) : 0.0f;
            if (threadIdx.x == i) gates[i][0] = expf(at.decays[own]), gates[i][1] = expf(at.strengths[own]);
        }
        __syncthreads();
#pragma unroll 1
        for (u32 i = 0; i < count; ++i) {
            float known[4] = {}, sums[4] = {};
            EACH(line, KEY_SIZE) known[line % 4] += state[line] * keys[i][line];
            const float decay = gates[i][0], change = gates[i][1] * (values[i][threadIdx.x] - decay * (known[0] + known[1] + known[2] + known[3]));
            EACH(line, KEY_SIZE) {
                state[line] = decay * state[line] + change * keys[i][line];
                sums[line % 4] += state[line] * queries[i][line];
            }
            if (is_real) at.output[((first + i) * HEADS + head) * VALUE_SIZE + column] = T::narrow(sums[0] + sums[1] + sums[2] + sums[3]);
        }
    }
    if (!is_real) return;
    EACH(line, KEY_SIZE) at.states[place(piece, line)] = state[line];
    if (piece == PIECES - 1) for (u64 token = end; token < TOKENS; ++token) at.output[(token * HEADS + head) * VALUE_SIZE + column] = 0;
}
