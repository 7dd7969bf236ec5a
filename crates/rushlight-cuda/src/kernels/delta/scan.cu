// Carries the state from chunk to chunk, or its gradient the other way.
//
// A warp takes 16 columns of the state, and holds them transposed as sums. All that it computes is transposed too, so
// each product's result is the left factor of the next, and no warp needs another's.
//
// What leaves a chunk in which a row starts does not depend on what enters it. So a block sets out from each such
// chunk, with zeros, and goes on through the next one. Rows are thereby scanned side by side.
constexpr u32 SLICE = THREADS / WARP * 16;

struct Stage {
    Keys queries, keys;
    Tile<CHUNK, CHUNK> inverse, scores;
    // Or the output's gradient. A warp reads its columns once, and then has them for its results.
    Tile<CHUNK, SLICE> values;
    Gates gates;
};

struct Scan {
    const Arguments& at;
    // The block's first column of the values, and the warp's within those.
    const u32 slice, own = threadIdx.x / WARP * 16;
    Square state[OF_KEY];

    // `Hᵀ Xᵀ` for the queries or keys X.
    INLINE void read(Square (&sums)[ALONG], const Factor (&held)[OF_KEY], const Keys& tile) const {
        EACH(step, OF_KEY) EACH(block, ALONG) sums[block].add(held[step], tile.right_by_columns(16 * block, 16 * step));
    }

    INLINE void write(const Factor (&values)[ALONG], const Keys& tile) {
        EACH(block, ALONG) EACH(step, OF_KEY) state[step].add(values[block], tile.right_by_terms(16 * block, 16 * step));
    }

    // Rounds the state, keeps it if there is a place, and lets it decay through the chunk.
    INLINE void hold(Factor (&held)[OF_KEY], State* kept, const Gates& gates) {
        EACH(step, OF_KEY) {
            held[step] = rounded(state[step]);
            // Turned, it is the right factor that finish.cu needs, and each lane there loads what the same lane stores
            // here.
            if (kept) (*global(kept))[(slice + own) / 16][step][lane()] = held[step].turned();
            EACH(i, 8) state[step][i] *= gates.a[CHUNK - 1];
        }
    }

    // Turns the results back by way of the warp's own columns of `values`, so that a thread stores 16 bytes at once. No
    // other warp touches those columns, so only its own lanes have to meet.
    INLINE void store(u16* to, Chunk chunk, Stage& stage, const Factor (&values)[ALONG]) const {
        __syncwarp();
        EACH(block, ALONG) stage.values.put_turned(16 * block, own, values[block]);
        __syncwarp();
        EACH(block, ALONG) {
            const u32 token = 16 * block + lane() / 2, col = own + lane() % 2 * 8;
            if (token < chunk.tokens()) *(Words<16>*)(global(to) + chunk.values() + token * VALUE_PITCH + slice + col) = stage.values.run(token, col);
        }
    }

    INLINE void forward(Chunk chunk, Stage& stage, bool stores) {
        const Gates& gates = stage.gates;
        Factor held[OF_KEY], errors[ALONG], written[ALONG], results[ALONG];
        hold(held, IS_GRADIENT && stores ? at.states + chunk.record() : nullptr, gates);
        Square known[ALONG];
        if (stores) read(known, held, stage.keys);
        EACH(block, ALONG) {
            const Factor values = stage.values.left_by_terms(16 * block, own);
            errors[block] = factor_of([&](int i) {
                const u32 token = 16 * block + Square::col(i);
                return gates.beta[token] * (values[i] - gates.a[token] * known[block][i]);
            });
        }
        EACH(block, ALONG) {
            Square sums;
            EACH(earlier, block + 1) sums.add(errors[earlier], stage.inverse.right_by_columns(16 * block, 16 * earlier));
            written[block] = rounded(sums);
            results[block] = factor_of([&](int i) { return sums[i] * gates.z[16 * block + Square::col(i)]; });
        }
        write(results, stage.keys);
        if (!stores) return;
        if constexpr (IS_GRADIENT) return store(at.written, chunk, stage, written);
        Square outputs[ALONG];
        read(outputs, held, stage.queries);
        EACH(block, ALONG) {
            EACH(i, 8) outputs[block][i] *= gates.a[16 * block + Square::col(i)];
            EACH(earlier, block + 1) outputs[block].add(written[earlier], stage.scores.right_by_columns(16 * block, 16 * earlier));
            results[block] = rounded(outputs[block]);
        }
        store(at.output, chunk, stage, results);
    }

    // With dU = Pᵀ dO + z ⊙ K dH' and dR = Tᵀ dU, it has dV = β ⊙ dR and dH = a_last dH' + Qᵀ (a ⊙ dO) - Kᵀ (a ⊙ dV).
    INLINE void backward(Chunk chunk, Stage& stage, bool stores) {
        const Gates& gates = stage.gates;
        Factor held[OF_KEY], by_output[ALONG], by_written[ALONG], by_errors[ALONG], by_values[ALONG], scaled[ALONG];
        hold(held, stores ? at.states_grad + chunk.record() : nullptr, gates);
        Square sums[ALONG];
        if (stores) read(sums, held, stage.keys);
        EACH(block, ALONG) by_output[block] = stage.values.left_by_terms(16 * block, own);
        EACH(block, ALONG) {
            EACH(i, 8) sums[block][i] *= gates.z[16 * block + Square::col(i)];
            EACH(later, ALONG) if (later >= block) sums[block].add(by_output[later], stage.scores.right_by_terms(16 * later, 16 * block));
            by_written[block] = rounded(sums[block]);
            scaled[block] = factor_of([&](int i) { return by_output[block][i] * gates.a[16 * block + Square::col(i)]; });
        }
        write(scaled, stage.queries);
        EACH(block, ALONG) {
            Square errors;
            EACH(later, ALONG) if (later >= block) errors.add(by_written[later], stage.inverse.right_by_terms(16 * later, 16 * block));
            by_errors[block] = rounded(errors);
            EACH(i, 8) errors[i] *= gates.beta[16 * block + Square::col(i)];
            by_values[block] = rounded(errors);
            scaled[block] = factor_of([&](int i) { return -errors[i] * gates.a[16 * block + Square::col(i)]; });
        }
        write(scaled, stage.keys);
        if (stores) store(at.written_grad, chunk, stage, by_errors), store(at.values_grad, chunk, stage, by_values);
    }

    template <bool IS_BACKWARD> INLINE void run(Stage* stages) {
        // Steps count chunks in the direction of the scan.
        const auto chunk_of = [](u32 step) { return Chunk{IS_BACKWARD ? CHUNKS - 1 - step : step}; };
        const auto has_start = [&](u32 step) { return global(at.prepared)[chunk_of(step).record()].gates.row[CHUNK - 1] != 0; };
        const u32 first = blockIdx.x;
        if (first > 0 && (first == CHUNKS - 1 || !has_start(first))) return;
        const auto fetch = [&](u32 step) {
            const Chunk chunk = chunk_of(step);
            const Prepared& prepared = at.prepared[chunk.record()];
            Stage& stage = stages[step % STAGES];
            stage.keys.fetch(at.keys + chunk.keys(), KEY_PITCH, chunk.tokens());
            stage.values.fetch((IS_BACKWARD ? at.output_grad : at.values) + chunk.values() + slice, VALUE_PITCH, chunk.tokens());
            stage.inverse.fetch(prepared.inverse, CHUNK);
            stage.gates.fetch(prepared.gates);
            if (IS_BACKWARD || !IS_GRADIENT) {
                stage.queries.fetch(at.queries + chunk.keys(), KEY_PITCH, chunk.tokens());
                stage.scores.fetch(prepared.scores, CHUNK);
            }
        };
        fetch(first);
#pragma unroll 1
        for (u32 step = first;; ++step) {
            Stage& stage = stages[step % STAGES];
            // The barrier makes this stage whole, and shows that no warp still works on the other one.
            finish_copies();
            __syncthreads();
            // The chunk that a block sets out from was entered with a state that this block lacks, so the block before
            // stores it.
            const bool is_last = step == CHUNKS - 1 || (step > first && stage.gates.row[CHUNK - 1] != 0), stores = step > first || step == 0;
            if (STAGES > 1 && !is_last) fetch(step + 1);
            if constexpr (IS_BACKWARD) backward(chunk_of(step), stage, stores);
            else forward(chunk_of(step), stage, stores);
            if (is_last) return;
            if (STAGES == 1) __syncthreads(), fetch(step + 1);
        }
    }
};

// For the gradient, half of the blocks find the states again, and the others go backward.
extern "C" __global__ void __launch_bounds__(THREADS) $name(const __grid_constant__ Arguments at) {
    extern __shared__ Words<16> dynamic[];
    Scan scan = {at, blockIdx.z % (VALUE_SIZE / SLICE) * SLICE};
    if (IS_GRADIENT && blockIdx.z >= VALUE_SIZE / SLICE) scan.run<true>((Stage*)dynamic);
    else scan.run<false>((Stage*)dynamic);
}
