// Attention of one query for each row to a cache of pages.
//
// A block takes GROUP query heads that share a key head, and one of SPLITS equal parts of what their row sees. Each TEAM
// of threads holds a head in SLOTS vectors of LANES, takes every TEAMS-th position of that part, and keeps a softmax of
// its own. The teams' softmaxes are joined in the block, and those of the parts by a second launch.

typedef T::Bits Bits;
constexpr u32 TEAMS = THREADS / TEAM;
// The elements of a token in the cache: the keys of all its heads, and then their values.
constexpr u32 TOKEN = 2 * KV_HEADS * HEAD_SIZE;
// A part's weighted sum of values, its highest score and its sum of weights.
constexpr u32 RECORD = HEAD_SIZE + 2;
#define NO_SCORE __uint_as_float(0xff800000u)

struct alignas(LANES * sizeof(Bits)) Vector { Bits lane[LANES]; };

struct Arguments {
    const Bits* queries;
    const Bits* cache;
    const i32* pages;
    const i32* lengths;
    const i64* window;
    const float* scale;
    const float* cap;
    const float* sinks;
    Bits* output;
    float* parts;
    u64* fault;
    u64 page_count;
    u64 width;
};

// Scores are exponents of 2. While there is none, weights are 0 and not NaN.
INLINE float weight_of(float score, float highest) { return quick_exp2(score - (highest == NO_SCORE ? 0.0f : highest)); }

// One element of a head's output, before the division by the sum of the weights.
struct Partial { float value, highest, sum; };

template <int COUNT, class Get> INLINE Partial joined(Get get) {
    Partial all = {0.0f, NO_SCORE, 0.0f};
    EACH(i, COUNT) all.highest = fmaxf(all.highest, get(i).highest);
    EACH(i, COUNT) {
        const Partial one = get(i);
        const float weight = weight_of(one.highest, all.highest);
        all.value += weight * one.value;
        all.sum += weight * one.sum;
    }
    return all;
}

// `head` counts through all rows.
INLINE void finish(const Arguments& a, u32 head, u32 element, Partial all) {
    if (HAS_SINKS) {
        const Partial seen = all, sink = {0.0f, global(a.sinks)[head % HEADS] * LOG2_E, 1.0f};
        all = joined<2>([&](int i) { return i == 0 ? seen : sink; });
    }
    global(a.output)[(u64)head * HEAD_SIZE + element] = T::narrow(all.sum == 0.0f ? 0.0f : all.value / all.sum);
}

INLINE void attend(const Arguments& a) {
    const u32 split = blockIdx.x % SPLITS, first_head = blockIdx.x / SPLITS * GROUP, row = first_head / HEADS;
    const u32 team = threadIdx.x / TEAM, member = threadIdx.x % TEAM;
    const auto holds = [&](int slot) { return (slot * TEAM + member) * LANES < HEAD_SIZE; };

    float query[GROUP][SLOTS][LANES], values[GROUP][SLOTS][LANES] = {}, highest[GROUP], sum[GROUP] = {};
    EACH(h, GROUP) {
        highest[h] = NO_SCORE;
        const Bits* own = global(a.queries) + (u64)(first_head + h) * HEAD_SIZE + member * LANES;
        EACH(s, SLOTS) EACH(l, LANES) query[h][s][l] = holds(s) ? T::widen(own[s * TEAM * LANES + l]) : 0.0f;
    }
    const float scale = *global(a.scale), cap = CAPPED ? *global(a.cap) : 1.0f;
    const u32 length = check_index(global(a.lengths)[row], a.width * PAGE_SIZE + 1, true, a.fault);
    const u32 seen = min(length, (u32)*global(a.window)), share = (seen + SPLITS - 1) / SPLITS;
    const u32 start = length - seen + split * share, end = min(length, start + share);
    const Bits* keys = global(a.cache) + first_head % HEADS / (HEADS / KV_HEADS) * HEAD_SIZE + member * LANES;

    // All teams make the same rounds, even without a position, since a shuffle needs the whole warp.
    for (u32 first = start; first < end; first += AT_ONCE * TEAMS) {
        const auto position = [&](int i) { return first + i * TEAMS + team; };
        i32 pages[AT_ONCE];
        EACH(i, AT_ONCE) pages[i] = position(i) < end ? global(a.pages)[row * a.width + position(i) / PAGE_SIZE] : 0;
        EACH(i, AT_ONCE) pages[i] = check_index(pages[i], a.page_count, true, a.fault);
        Vector k[AT_ONCE][SLOTS] = {}, v[AT_ONCE][SLOTS] = {};
        EACH(i, AT_ONCE) EACH(s, SLOTS) if (position(i) < end && holds(s)) {
            const Bits* key = keys + (u64)(pages[i] * PAGE_SIZE + position(i) % PAGE_SIZE) * TOKEN + s * TEAM * LANES;
            k[i][s] = *(const Vector*)key;
            v[i][s] = *(const Vector*)(key + TOKEN / 2);
        }
        EACH(h, GROUP) {
            float scores[AT_ONCE] = {};
            const float before = highest[h];
            EACH(i, AT_ONCE) {
                EACH(s, SLOTS) EACH(l, LANES) scores[i] += query[h][s][l] * T::widen(k[i][s].lane[l]);
                // A team is a power of two of neighbouring lanes, so this leaves the whole dot product in each member.
                EACH(bit, 5) if (1u << bit < TEAM) scores[i] += __shfl_xor_sync(WHOLE_WARP, scores[i], 1 << bit);
                const float score = CAPPED ? cap * tanhf(scores[i] * scale / cap) : scores[i] * scale;
                scores[i] = position(i) < end ? score * LOG2_E : NO_SCORE;
                highest[h] = fmaxf(highest[h], scores[i]);
            }
            const float correction = weight_of(before, highest[h]);
            sum[h] *= correction;
            EACH(s, SLOTS) EACH(l, LANES) values[h][s][l] *= correction;
            EACH(i, AT_ONCE) {
                const float weight = weight_of(scores[i], highest[h]);
                sum[h] += weight;
                EACH(s, SLOTS) EACH(l, LANES) values[h][s][l] += weight * T::widen(v[i][s].lane[l]);
            }
        }
    }

    extern __shared__ float of_teams[][GROUP][RECORD];
    EACH(h, GROUP) {
        float* record = of_teams[team][h];
        EACH(s, SLOTS) EACH(l, LANES) if (holds(s)) record[(s * TEAM + member) * LANES + l] = values[h][s][l];
        if (member == 0) record[HEAD_SIZE] = highest[h], record[HEAD_SIZE + 1] = sum[h];
    }
    __syncthreads();
    for (u32 at = threadIdx.x; at < GROUP * HEAD_SIZE; at += THREADS) {
        const u32 h = at / HEAD_SIZE, element = at % HEAD_SIZE;
        const Partial all = joined<TEAMS>([&](int i) {
            return Partial{of_teams[i][h][element], of_teams[i][h][HEAD_SIZE], of_teams[i][h][HEAD_SIZE + 1]};
        });
        if (SPLITS == 1) {
            finish(a, first_head + h, element, all);
            continue;
        }
        float* record = global(a.parts) + ((u64)(first_head + h) * SPLITS + split) * RECORD;
        record[element] = all.value;
        if (element == 0) record[HEAD_SIZE] = all.highest, record[HEAD_SIZE + 1] = all.sum;
    }
}

// A block takes one head.
INLINE void join_parts(const Arguments& a) {
    const float* records = global(a.parts) + (u64)blockIdx.x * SPLITS * RECORD;
    for (u32 element = threadIdx.x; element < HEAD_SIZE; element += THREADS) {
        finish(a, blockIdx.x, element, joined<SPLITS>([&](int i) {
            return Partial{records[i * RECORD + element], records[i * RECORD + HEAD_SIZE], records[i * RECORD + HEAD_SIZE + 1]};
        }));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) $name(const Arguments arguments) {
    let_next_start();
    await_earlier();
    $stage(arguments);
}
