// Makes the gates, T and P of one chunk and head. A warp takes 16 tokens.
struct Memory {
    Keys queries, keys;
    Gates gates;
    float lower[CHUNK][CHUNK + 4], decays[CHUNK];
    bool starts[CHUNK];
};

extern "C" __global__ void __launch_bounds__(THREADS) $name(const Arguments at) {
    extern __shared__ Words<16> dynamic[];
    Memory& memory = *(Memory*)dynamic;
    Gates& gates = memory.gates;
    const Chunk chunk = {blockIdx.x};
    Prepared& prepared = *global(at.prepared + chunk.record());
    const u32 own = threadIdx.x, top = own / WARP * 16;
    memory.queries.fetch(at.queries + chunk.keys(), KEY_PITCH, chunk.tokens());
    memory.keys.fetch(at.keys + chunk.keys(), KEY_PITCH, chunk.tokens());
    if (own < CHUNK) {
        // A token past the end starts a row of its own and writes nothing, so it changes no other token.
        const bool is_real = own < chunk.tokens();
        memory.starts[own] = !is_real || at.starts[chunk.number * CHUNK + own];
        memory.decays[own] = is_real ? at.decays[chunk.gate(own)] : 0.0f;
        gates.beta[own] = is_real ? expf(at.strengths[chunk.gate(own)]) : 0.0f;
    }
    __syncthreads();
    if (own < CHUNK) {
        float decayed = 0.0f;
        u32 row = 0;
        EACH(token, CHUNK) if (token <= own) {
            decayed = memory.starts[token] ? 0.0f : decayed + memory.decays[token];
            row += memory.starts[token];
        }
        gates.decayed[own] = decayed, gates.row[own] = row, gates.a[own] = row == 0 ? quick_exp(decayed) : 0.0f;
    }
    finish_copies();
    __syncthreads();
    if (own < CHUNK) gates.z[own] = gates.between(CHUNK - 1, own);

    for (u32 left = 0; left <= top; left += 16) {
        Square scores, overlaps;
        EACH(step, OF_KEY) {
            const Factor keys = memory.keys.right_by_columns(left, 16 * step);
            scores.add(memory.queries.left_by_rows(top, 16 * step), keys);
            overlaps.add(memory.keys.left_by_rows(top, 16 * step), keys);
        }
        EACH(i, 8) {
            const u32 row = top + Square::row(i), col = left + Square::col(i);
            const float share = gates.between(row, col);
            scores[i] *= share;
            memory.lower[row][col] = overlaps[i] * share * gates.beta[row];
        }
        const Factor pairs = rounded(scores);
        EACH(i, 4) *(u32*)&prepared.scores[(top + Square::row(2 * i)) * CHUNK + left + Square::col(2 * i)] = pairs.pairs[i];
    }
    __syncthreads();

    // The warps that have no column of T copy the gates out meanwhile.
    if (own >= CHUNK) {
        for (u32 i = own - CHUNK; i < sizeof(Gates) / 16; i += THREADS - CHUNK) ((Words<16>*)&prepared.gates)[i] = ((Words<16>*)&gates)[i];
        return;
    }
    // A thread solves for one column of T, in f32 and from the top down. Four sums keep its arithmetic busy.
    float column[CHUNK];
    EACH(row, CHUNK) {
        float sums[4] = {row == own ? 1.0f : 0.0f};
        EACH(term, CHUNK) if (term < row) sums[term % 4] -= memory.lower[row][term] * column[term];
        column[row] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        prepared.inverse[row * CHUNK + own] = T::narrow(column[row]);
    }
}
