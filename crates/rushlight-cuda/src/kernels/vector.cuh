// Vectors of LANES consecutive columns, and how they move between memory and registers.

constexpr Col FULL_VECTORS = COLS / LANES;
constexpr int RAGGED_LANES = COLS % LANES;
constexpr Col VECTORS = FULL_VECTORS + (RAGGED_LANES != 0);

// One vector of a thread, which may lie partly or wholly outside the grid.
struct Slot {
    Col vector;
    Col col;
    bool full;
    bool some;
    INLINE bool has(int lane) const { return lane < RAGGED_LANES ? some : full; }
};

// The vectors that a thread handles at once. Neighbouring threads take neighbouring vectors.
struct Sweep {
    Col first;
    // No team's sweep starts later. It is a constant, so most tests of the edge compile away.
    Col latest_start;
    bool active;

    INLINE Slot slot(int k) const {
        const Col vector = first + k * TEAM;
        const bool inside = latest_start + (k + 1) * TEAM <= FULL_VECTORS;
        return {vector, vector * LANES, active && (inside || vector < FULL_VECTORS), active && (inside || vector < VECTORS)};
    }
};

// A vector as it lies in memory. Lanes are widened at their use, so that no load waits for another.
template <class T> struct Pack {
    typedef typename T::Bits Bits;
    static constexpr int SIZE = sizeof(Bits);
    static constexpr int WORDS = (LANES * SIZE + 3) / 4;
    alignas(WORDS < 4 ? 4 * WORDS : 16) u32 word[WORDS];

    INLINE Bits bits(int lane) const {
        const int at = lane * SIZE;
        if constexpr (SIZE == 8) return word[at / 4] | (u64)word[at / 4 + 1] << 32;
        else return (Bits)(word[at / 4] >> at % 4 * 8);
    }

    // The lane must still be zero.
    INLINE void set_bits(int lane, Bits bits) {
        const int at = lane * SIZE;
        word[at / 4] |= (u32)bits << at % 4 * 8;
        if constexpr (SIZE == 8) word[at / 4 + 1] = (u32)(bits >> 32);
    }

    INLINE typename T::Value operator[](int lane) const { return T::widen(bits(lane)); }
};

template <class T> INLINE Pack<T> pack(const typename T::Value (&values)[LANES]) {
    Pack<T> packed = {};
    EACH(lane, LANES) packed.set_bits(lane, T::narrow(values[lane]));
    return packed;
}

template <> INLINE Pack<BF16> pack<BF16>(const float (&values)[LANES]) {
    Pack<BF16> packed;
    // One instruction rounds two lanes. The remainder keeps a single lane from reading past its array.
    EACH(i, (LANES + 1) / 2) packed.word[i] = bf16_pair(values[2 * i], values[(2 * i + 1) % LANES]);
    return packed;
}

template <bool E5M2> INLINE Pack<U8> pack_codes(const float (&values)[LANES]) {
    Pack<U8> packed = {};
    EACH(i, (LANES + 1) / 2) packed.word[i / 2] |= fp8_pair<E5M2>(values[2 * i], values[(2 * i + 1) % LANES]) << i % 2 * 16;
    return packed;
}

template <class T> INLINE typename T::Value load_one(const typename T::Bits* from, bool real) {
    return T::widen(real ? *from : 0);
}

// `position` maps a column to its distance from `row`.
template <class T, class Position> INLINE Pack<T> load_lanes(const typename T::Bits* row, Slot at, Position position) {
    Pack<T> packed = {};
    EACH(lane, LANES) packed.set_bits(lane, at.has(lane) ? row[position(at.col + lane)] : 0);
    return packed;
}

template <class T, class Position> INLINE void store_lanes(typename T::Bits* row, Slot at, Pack<T> packed, Position position) {
    EACH(lane, LANES) if (at.has(lane)) row[position(at.col + lane)] = packed.bits(lane);
}

// Loads consecutive elements, BYTES at a time.
template <class T, int BYTES> INLINE Pack<T> load(const typename T::Bits* from, Slot at) {
    Pack<T> packed = {};
    if (at.full) {
        EACH(i, sizeof(packed) / BYTES) {
            const Words<BYTES> words = ((const Words<BYTES>*)from)[i];
            EACH(j, BYTES / 4) packed.word[i * (BYTES / 4) + j] = words.word[j];
        }
    } else if (at.some) {
        EACH(lane, RAGGED_LANES) packed.set_bits(lane, from[lane]);
    }
    return packed;
}

template <class T, int BYTES> INLINE void store(typename T::Bits* to, Slot at, Pack<T> packed) {
    if (at.full) {
        EACH(i, sizeof(packed) / BYTES) {
            Words<BYTES> words;
            EACH(j, BYTES / 4) words.word[j] = packed.word[i * (BYTES / 4) + j];
            ((Words<BYTES>*)to)[i] = words;
        }
    } else if (at.some) {
        EACH(lane, RAGGED_LANES) to[lane] = packed.bits(lane);
    }
}

// Starts to copy a 16-byte vector into a row in shared memory, from where only this thread reads it.
template <class T> INLINE void stash(Pack<T>* row, const typename T::Bits* from, Slot at) {
    if (at.full) start_copy((Words<16>*)(row + at.vector), (const Words<16>*)from);
    else if (at.some) row[at.vector] = load<T, 16>(from, at);
}

template <class T> INLINE Pack<T> unstash(const Pack<T>* row, Slot at) {
    return at.some ? row[at.vector] : Pack<T>{};
}

// The lane in which a counter that starts the vector at `first` equals `wanted`, or else LANES.
template <class T> INLINE int lane_of(T wanted, u64 first) {
    // The difference has no sign, so a value below `first` wraps far past the last lane.
    const auto lane = wrapping(wanted) - wrapping((T)first);
    return lane < LANES ? (int)lane : LANES;
}
