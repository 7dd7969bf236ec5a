// Integer names, and everything that needs PTX or depends on the architecture.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;

#define INLINE __device__ __forceinline__
// An array stays in registers only if every loop over it is unrolled.
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (int)(count); ++i)

constexpr u32 WARP = 32;
constexpr u32 WHOLE_WARP = 0xffffffffu;

// A chained kernel starts while those before it still run, so that its launch costs no time. Until `await_earlier`, it
// may only read what none of them writes. Its pointers promise nothing, or the compiler could move their loads ahead of the wait.
#ifdef CHAINED
#define UNSHARED
INLINE void let_next_start() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void await_earlier() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
#define UNSHARED __restrict__
INLINE void let_next_start() {}
INLINE void await_earlier() {}
#endif

// Spares each access through a pointer from a table the test for shared memory.
template <class T> INLINE T* global(T* pointer) {
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

// What one instruction moves.
template <int BYTES> struct alignas(BYTES) Words { u32 word[BYTES / 4]; };

// The halves of a pair of bf16, each of which is the upper half of a float.
INLINE float low_of(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float high_of(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }

#if __CUDA_ARCH__ >= 800

INLINE u32 bf16_pair(float low, float high) {
    u32 pair;
    // The instruction takes the upper half first.
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE float maximum(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE float minimum(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE void start_copy(Words<16>* shared, const Words<16>* global) {
    const u32 to = (u32)__cvta_generic_to_shared(shared);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(__cvta_generic_to_global(global))
                 : "memory");
}

INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#else

// Adding just under half a step, and the lowest bit that is kept, rounds a tie to even. A NaN could carry into the
// sign.
INLINE u32 bf16_bits(float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

INLINE u32 bf16_pair(float low, float high) { return bf16_bits(low) | bf16_bits(high) << 16; }
INLINE float maximum(float a, float b) { return a != a || b != b ? a + b : fmaxf(a, b); }
INLINE float minimum(float a, float b) { return a != a || b != b ? a + b : fminf(a, b); }
INLINE void start_copy(Words<16>* shared, const Words<16>* global) { *shared = *global; }
INLINE void finish_copies() {}

#endif

INLINE u16 f16_bits(float x) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

INLINE float f16_value(u16 bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

INLINE float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float quick_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Within two units in the last place over the whole range, and without a branch.
INLINE float quick_divide(float a, float b) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// Barrier 0 is the one that __syncthreads uses.
INLINE void meet_at_barrier(u32 barrier, u32 threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
