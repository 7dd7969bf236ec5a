// Element types, and the functions of single values.

struct F32 {
    typedef u32 Bits;
    typedef float Value;
    static INLINE Value widen(Bits bits) { return __uint_as_float(bits); }
    static INLINE Bits narrow(Value x) { return __float_as_uint(x); }
};

struct BF16 {
    typedef u16 Bits;
    typedef float Value;
    static INLINE Value widen(Bits bits) { return __uint_as_float((u32)bits << 16); }
    static INLINE Bits narrow(Value x) { return (Bits)bf16_pair(x, 0.0f); }
};

struct F16 {
    typedef u16 Bits;
    typedef float Value;
    static INLINE Value widen(Bits bits) { return f16_value(bits); }
    static INLINE Bits narrow(Value x) { return f16_bits(x); }
};

template <class Stored, class Held> struct Integer {
    typedef Stored Bits;
    typedef Held Value;
    static INLINE Value widen(Bits bits) { return (Value)bits; }
    static INLINE Bits narrow(Value x) { return (Bits)x; }
};

typedef Integer<u64, i64> I64;
typedef Integer<u32, i32> I32;
typedef Integer<u32, i64> U32;
typedef Integer<u8, i32> U8;
typedef Integer<u8, bool> Bool;

template <class T> INLINE typename T::Value round_to(typename T::Value x) { return T::widen(T::narrow(x)); }
// The upper half of a pair is already in a float's place.
template <> INLINE float round_to<BF16>(float x) { return __uint_as_float(bf16_pair(0.0f, x)); }

// The instructions saturate, but not all of them turn NaN into 0.
INLINE i32 truncate_to_i32(float x) { return x != x ? 0 : __float2int_rz(x); }
INLINE i64 truncate_to_i64(float x) { return x != x ? 0 : __float2ll_rz(x); }

// Signed overflow is undefined, so integers wrap by way of their unsigned types.
INLINE u32 wrapping(i32 x) { return (u32)x; }
INLINE u64 wrapping(i64 x) { return (u64)x; }

INLINE float add(float a, float b) { return a + b; }
INLINE float subtract(float a, float b) { return a - b; }
// The compiler never merges this product into a later sum.
INLINE float multiply(float a, float b) { return __fmul_rn(a, b); }
INLINE float negate(float x) { return -x; }
INLINE float magnitude(float x) { return fabsf(x); }

template <class T> INLINE T add(T a, T b) { return (T)(wrapping(a) + wrapping(b)); }
template <class T> INLINE T subtract(T a, T b) { return (T)(wrapping(a) - wrapping(b)); }
template <class T> INLINE T multiply(T a, T b) { return (T)(wrapping(a) * wrapping(b)); }
template <class T> INLINE T negate(T x) { return subtract((T)0, x); }
template <class T> INLINE T magnitude(T x) { return x < 0 ? negate(x) : x; }
template <class T> INLINE T maximum(T a, T b) { return a > b ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a < b ? a : b; }

constexpr float LOG2_E = 1.4426950408889634f;

// The relative error is about 1e-7 * (2 + |x|).
INLINE float quick_exp(float x) { return quick_exp2(x * LOG2_E); }

// The hardware's own tanh is too coarse for `1 + tanh(x)`, which GELU takes at negative x.
INLINE float quick_tanh(float x) {
    const float away_from_zero = 1.0f - 2.0f * quick_reciprocal(quick_exp2(x * (2.0f * LOG2_E)) + 1.0f);
    // Near zero the difference above cancels, and `x` itself is off by only x³ / 3.
    return fabsf(x) < 1.0f / 128 ? x : away_from_zero;
}

INLINE u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x21f0aaadu;
    x = (x ^ x >> 15) * 0x735a2d97u;
    return x ^ x >> 15;
}

// The 24 bits that `uniform` is made of.
INLINE u32 random_bits(u64 key, u64 index) {
    const u32 high = (u32)(index >> 32) * 0x9e3779b9u;
    return mix(mix((u32)index + (u32)key) ^ (u32)(key >> 32) ^ high) >> 8;
}

// Bit for bit `rushlight_ir::random::uniform`.
INLINE float uniform(u64 key, u64 index) { return (float)(i32)random_bits(key, index) * (1.0f / 16777216); }

// Threads past the edge of the grid hold made-up values, which are not `real` and never fault.
template <class T> INLINE T check_index(T index, u64 limit, bool real, u64* fault) {
    // A negative index becomes a huge one, so one comparison tests both ends.
    if ((u64)(i64)index < limit) return index;
    // Only the thread that claims the record writes its index, so the two words belong together.
    if (real && atomicCAS(fault, 0ull, limit + 1) == 0) fault[1] = (u64)(i64)index;
    return 0;
}
