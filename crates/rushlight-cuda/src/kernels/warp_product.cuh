// Matrix products of one warp, which every GPU since Turing has.
//
// Of a 16 x 8 block of sums, a thread holds the rows `lane / 4` and 8 below, and in each the two columns from
// `lane % 4 * 2`. Its sum `i` is in the lower row if `i / 2` is 1. Two such blocks side by side, rounded to pairs, are
// exactly a 16 x 16 left factor, so a product feeds the next one without leaving the registers.

#define SUMS "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
#define PRODUCT(type) \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// Adds 16 x 16 by 16 x 8. Each word of a factor has the two terms from `lane % 4 * 2` of eight. Those of `a` are the
// upper and the lower row in the first eight terms, and then in the last eight. Those of `b` are the column `lane / 4`
// in the first eight and in the last.
INLINE void add_product(float (&sums)[4], const u32* a, const u32* b) {
#if __CUDA_ARCH__ >= 800
    if constexpr (IS_BF16) PRODUCT("bf16"); else PRODUCT("f16");
#else
    // Turing takes only f16, and half as many terms at a time.
    EACH(i, 2) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : SUMS : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
    }
#endif
}

// Reads a 16 x 16 factor from shared memory. Lanes `8 q` to `8 q + 7` give the addresses of the lines of the 8 x 8
// quarter that goes to word `q`.
template <bool TRANSPOSES> INLINE void load_square(u32 (&to)[4], u32 address) {
    if constexpr (TRANSPOSES) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
    }
}
