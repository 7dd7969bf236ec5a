// The 8-bit codes of two floats, of which the first is in the low byte. What is too large becomes the largest code.
template <bool E5M2> INLINE u32 fp8_pair(float low, float high) {
    u16 bits;
    if constexpr (E5M2) asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
    else asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
    return bits;
}
