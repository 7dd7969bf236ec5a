// A plain tiled matmul, for the forms that cuBLASLt has no algorithm for.
// The text before this defines the types Input and Output, the sizes, and each matrix's strides.

struct f32 { float value; };
struct bf16 { unsigned short bits; };
struct f16 { unsigned short bits; };

__device__ float widen(f32 x) { return x.value; }
__device__ float widen(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }
__device__ float widen(f16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

__device__ void store(f32* to, float x) { to->value = x; }
__device__ void store(f16* to, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to->bits) : "f"(x)); }
// Rounds to nearest even by hand: GPUs before sm_80 have no instruction for it.
__device__ void store(bf16* to, float x) {
    unsigned bits = __float_as_uint(x);
    // Adding just under half a step, and the lowest bit that is kept, sends a tie to the even side.
    to->bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

extern "C" __global__ void matmul(
    const Input* a, const Input* b, const Output* bias, const Output* addend, Output* output) {
    __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
    const long long across = (N + TILE - 1) / TILE, down = (M + TILE - 1) / TILE;
    const int x = threadIdx.x, y = threadIdx.y;
    for (long long tile = blockIdx.x; tile < BATCH * down * across; tile += gridDim.x) {
        const long long batch = tile / (down * across);
        const long long row = tile / across % down * TILE + y, column = tile % across * TILE + x;
        float sum = 0;
        for (long long k = 0; k < K; k += TILE) {
            a_tile[y][x] = row < M && k + x < K ? widen(a[AT_A(batch, row, k + x)]) : 0;
            b_tile[y][x] = k + y < K && column < N ? widen(b[AT_B(batch, k + y, column)]) : 0;
            __syncthreads();
            for (int i = 0; i < TILE; i++) sum += a_tile[y][i] * b_tile[i][x];
            __syncthreads();
        }
        if (row < M && column < N) {
            if (bias) sum += widen(bias[column]);
            if (addend) sum += widen(addend[AT_ADDEND(batch, row, column)]);
            store(&output[AT_OUTPUT(batch, row, column)], sum);
        }
    }
}
