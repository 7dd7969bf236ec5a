// The gradients of the queries, keys and gates of one chunk and head, from what the scans left. A warp takes 16 tokens.
//
// With G = dO Uᵀ ⊙ D, and M = -β ⊙ dR Uᵀ ⊙ D below the diagonal:
//
//     dQ = a ⊙ dO Hᵀ + G K
//     dK = (M K - a β ⊙ dR Hᵀ) + (Gᵀ Q + Mᵀ K + z ⊙ U dH'ᵀ)        as a token reads, and as it writes
//
// A token's decay so far scales what it reads and divides what it writes, which gives its gradient as a difference of
// dot products. Both sides use the same rounded G and M, so what should cancel does. The gradient of log β is dR · U.
typedef Tile<CHUNK, VALUE_SIZE> Values;

struct Memory {
    Keys queries, keys;
    Values by_output, by_errors, written;
    Gates gates;
    float by_decayed[CHUNK], by_last[THREADS / WARP];
};

template <u32 LANES> INLINE float sum_over_lanes(float x) {
    for (u32 distance = 1; distance < LANES; distance *= 2) x += __shfl_xor_sync(WHOLE_WARP, x, distance);
    return x;
}

extern "C" __global__ void __launch_bounds__(THREADS) $name(const Arguments at) {
    extern __shared__ Words<16> dynamic[];
    Memory& memory = *(Memory*)dynamic;
    const Gates& gates = memory.gates;
    const Chunk chunk = {blockIdx.x};
    const u32 warp = threadIdx.x / WARP, top = 16 * warp, tokens = chunk.tokens();
    memory.queries.fetch(at.queries + chunk.keys(), KEY_PITCH, tokens);
    memory.keys.fetch(at.keys + chunk.keys(), KEY_PITCH, tokens);
    memory.by_output.fetch(at.output_grad + chunk.values(), VALUE_PITCH, tokens);
    memory.by_errors.fetch(at.written_grad + chunk.values(), VALUE_PITCH, tokens);
    memory.written.fetch(at.written + chunk.values(), VALUE_PITCH, tokens);
    memory.gates.fetch(at.prepared[chunk.record()].gates);
    const State &state = *global(at.states + chunk.record()), &by_state = *global(at.states_grad + chunk.record());

    // What the last token's decay gets beside its own. This also brings both states into the cache.
    float by_last = 0.0f;
    for (u32 block = warp; block < OF_VALUE; block += THREADS / WARP) EACH(step, OF_KEY) {
        const Factor one = state[block][step][lane()], other = by_state[block][step][lane()];
        EACH(i, 8) by_last += one[i] * other[i];
    }
    finish_copies();
    __syncthreads();
    by_last *= gates.a[CHUNK - 1];

    // Adds the dot products of the warp's rows, of which a thread has a share of two.
    const auto add_dots = [&](float (&dots)[2], float sign, const Keys& tile, Square (&sums)[OF_KEY]) {
        EACH(step, OF_KEY) {
            const Factor own = tile.left_by_rows(top, 16 * step);
            EACH(i, 8) dots[i / 2 % 2] += sign * own[i] * sums[step][i];
        }
    };
    const auto store = [&](u16* to, Square (&sums)[OF_KEY]) {
        EACH(step, OF_KEY) {
            const Factor own = rounded(sums[step]);
            EACH(i, 4) if (const u32 token = top + Square::row(2 * i); token < tokens) {
                *(u32*)(global(to) + chunk.gate(token) * KEY_SIZE + 16 * step + Square::col(2 * i)) = own.pairs[i];
            }
        }
    };

    Square by_query[OF_KEY], by_key[OF_KEY];
#pragma unroll 2
    for (u32 block = 0; block < OF_VALUE; ++block) {
        const Factor by_output = memory.by_output.left_by_rows(top, 16 * block), by_errors = memory.by_errors.left_by_rows(top, 16 * block);
        EACH(step, OF_KEY) {
            const Factor right = state[block][step][lane()];
            by_query[step].add(by_output, right), by_key[step].add(by_errors, right);
        }
    }
    EACH(step, OF_KEY) EACH(i, 8) {
        const u32 token = top + Square::row(i);
        by_query[step][i] *= gates.a[token], by_key[step][i] *= -gates.a[token] * gates.beta[token];
    }
#pragma unroll 1
    for (u32 earlier = 0; earlier <= top; earlier += 16) {
        Square g, m;
        EACH(block, OF_VALUE) {
            const Factor written = memory.written.right_by_columns(earlier, 16 * block);
            g.add(memory.by_output.left_by_rows(top, 16 * block), written), m.add(memory.by_errors.left_by_rows(top, 16 * block), written);
        }
        EACH(i, 8) {
            const u32 reader = top + Square::row(i), writer = earlier + Square::col(i);
            if (reader == writer && reader < tokens) at.strengths_grad[chunk.gate(reader)] = m[i];
            const float share = gates.between(reader, writer);
            g[i] *= share, m[i] *= reader == writer ? 0.0f : -share * gates.beta[reader];
        }
        const Factor of_queries = rounded(g), of_keys = rounded(m);
        EACH(step, OF_KEY) {
            const Factor keys = memory.keys.right_by_terms(earlier, 16 * step);
            by_query[step].add(of_queries, keys), by_key[step].add(of_keys, keys);
        }
    }
    float by_decayed[2] = {}, carried[2] = {};
    add_dots(by_decayed, 1.0f, memory.queries, by_query), add_dots(by_decayed, 1.0f, memory.keys, by_key);
    store(at.queries_grad, by_query);

    Square as_writer[OF_KEY];
#pragma unroll 2
    for (u32 block = 0; block < OF_VALUE; ++block) {
        const Factor written = memory.written.left_by_rows(top, 16 * block);
        EACH(step, OF_KEY) as_writer[step].add(written, Factor(by_state[block][step][lane()]));
    }
    EACH(step, OF_KEY) EACH(i, 8) as_writer[step][i] *= gates.z[top + Square::row(i)];
    add_dots(carried, 1.0f, memory.keys, as_writer);
#pragma unroll 1
    for (u32 later = top; later < CHUNK; later += 16) {
        Square g, m;
        EACH(block, OF_VALUE) {
            const Factor written = memory.written.left_by_rows(top, 16 * block);
            g.add(written, memory.by_output.right_by_columns(later, 16 * block)), m.add(written, memory.by_errors.right_by_columns(later, 16 * block));
        }
        EACH(i, 8) {
            const u32 reader = later + Square::col(i), writer = top + Square::row(i);
            const float share = gates.between(reader, writer);
            g[i] *= share, m[i] *= reader == writer ? 0.0f : -share * gates.beta[reader];
        }
        const Factor of_queries = rounded(g), of_keys = rounded(m);
        EACH(step, OF_KEY) {
            as_writer[step].add(of_queries, memory.queries.right_by_terms(later, 16 * step));
            as_writer[step].add(of_keys, memory.keys.right_by_terms(later, 16 * step));
        }
    }
    add_dots(by_decayed, -1.0f, memory.keys, as_writer);
    EACH(step, OF_KEY) EACH(i, 8) by_key[step][i] += as_writer[step][i];
    store(at.keys_grad, by_key);

    // The four threads of a row all get the same sum, so it does not matter whose store lands last.
    EACH(half, 2) memory.by_decayed[top + Square::row(2 * half)] = sum_over_lanes<4>(by_decayed[half]);
    memory.by_last[warp] = sum_over_lanes<WARP>(by_last + carried[0] + carried[1]);
    __syncthreads();
    // A token's own decay is in the sums of all later ones of its row, unless the row starts with it.
    const u32 own = threadIdx.x;
    if (own >= tokens) return;
    float sum = 0.0f;
    if (gates.row[own] == gates.row[CHUNK - 1]) EACH(other, THREADS / WARP) sum += memory.by_last[other];
    EACH(token, CHUNK) if (token >= own && gates.row[token] == gates.row[own]) sum += memory.by_decayed[token];
    at.decays_grad[chunk.gate(own)] = gates.row[own] == (own == 0 ? 0 : gates.row[own - 1]) ? sum : 0.0f;
}
