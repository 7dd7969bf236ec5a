// Rounds two floats to one word of the 16-bit type that IS_BF16 names.
INLINE u32 pair_of(float low, float high) {
    if (IS_BF16) return bf16_pair(low, high);
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return f16_bits(low) | (u32)f16_bits(high) << 16;
#endif
}
