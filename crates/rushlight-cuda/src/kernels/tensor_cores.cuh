// Hopper's matrix products in bf16 or other FACTORS, which a warpgroup starts and later waits for.
//
// Of the 64 rows of sums, a thread holds the rows `16 * warp + lane / 4` and 8 below. Its sum `i` is in the lower one if
// `i / 2` is odd, and in the column `i / 4 * 8 + lane % 4 * 2 + i % 2`.

// A tile lies in lines of 128 bytes, which the copy engine swizzles as the products expect: vector `v` of 16 bytes in
// line `r` lies at `v ^ r % 8`. Both take `r` from the address, so a tile starts at a multiple of 1024.
constexpr u32 LINE = 128;

// A factor in swizzled lines. The fields at the bits 0, 16 and 32 are its address, the `box_bytes` to the next 64
// elements along a line, and the 1024 bytes to the next eight lines. Bit 62 names the swizzle. All three fields count
// in 16 bytes, so adding 2 moves a factor 16 elements along its lines, and adding LINE moves it 16 lines down.
INLINE u64 factor_at(u32 address, u64 box_bytes = 64 * LINE) {
    return (address & 0x3ffff) >> 4 | box_bytes >> 4 << 16 | 1024ull >> 4 << 32 | 1ull << 62;
}

#ifndef FACTORS
#define FACTORS "bf16.bf16"
#endif

#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define THIRTY_TWO(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12), FOUR(i + 16), FOUR(i + 20), FOUR(i + 24), FOUR(i + 28)
#define FIRST_SUMS "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, " \
                   "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LATER_SUMS "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, " \
                   "%51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define LAST_SUMS "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, " \
                  "%82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, " \
                  "%100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, " \
                  "%114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define PRODUCT_64 "wgmma.mma_async.sync.aligned.m64n64k16.f32." FACTORS " {" FIRST_SUMS "}, "
#define PRODUCT_128 "wgmma.mma_async.sync.aligned.m64n128k16.f32." FACTORS " {" FIRST_SUMS ", " LATER_SUMS "}, "
#define PRODUCT_256 "wgmma.mma_async.sync.aligned.m64n256k16.f32." FACTORS " {" FIRST_SUMS ", " LATER_SUMS ", " LAST_SUMS "}, "

// Puts the thread's earlier uses of the sums, and of a factor in registers, before the products that follow.
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Lets the products and the copy engine see what the thread has stored in shared memory, once a barrier has passed.
INLINE void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts 64 x 16 by 16 x COLUMNS, which is 64, 128 or 256. B_BY_ROW says that the lines of b run along its rows, and
// A_BY_COLUMN that those of a run along its columns.
// After the factors, the instruction takes whether to add, the signs of a and b, and whether each is transposed.
template <int COLUMNS, int B_BY_ROW, int A_BY_COLUMN = 0> INLINE void start_product(float* sums, u64 a, u64 b, bool adds) {
    if constexpr (COLUMNS == 64) {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %34, 0; " PRODUCT_64 "%32, %33, p, 1, 1, %36, %35; }"
                     : THIRTY_TWO(0) : "l"(a), "l"(b), "r"((u32)adds), "n"(B_BY_ROW), "n"(A_BY_COLUMN));
    } else if constexpr (COLUMNS == 256) {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %130, 0; " PRODUCT_256 "%128, %129, p, 1, 1, %132, %131; }"
                     : THIRTY_TWO(0), THIRTY_TWO(32), THIRTY_TWO(64), THIRTY_TWO(96)
                     : "l"(a), "l"(b), "r"((u32)adds), "n"(B_BY_ROW), "n"(A_BY_COLUMN));
    } else {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %66, 0; " PRODUCT_128 "%64, %65, p, 1, 1, %68, %67; }"
                     : THIRTY_TWO(0), THIRTY_TWO(32) : "l"(a), "l"(b), "r"((u32)adds), "n"(B_BY_ROW), "n"(A_BY_COLUMN));
    }
}

// The same with `a` in registers, as four pairs in the order of eight sums. It always adds, and b is by row.
template <int COLUMNS> INLINE void start_adding_product(float* sums, const u32* a, u64 b) {
    if constexpr (COLUMNS == 64) {
        asm volatile(PRODUCT_64 "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                     : THIRTY_TWO(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
    } else {
        asm volatile(PRODUCT_128 "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                     : THIRTY_TWO(0), THIRTY_TWO(32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
    }
}

// Makes a batch of the products since the last one.
INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all batches but the latest few.
template <int PENDING> INLINE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of these registers across this point. It takes a product to be done with them
// once it has started, and does not know that the wait concerns them.
template <int COUNT> INLINE void settle(float (&sums)[COUNT]) { EACH(i, COUNT) asm volatile("" : "+f"(sums[i])::"memory"); }
template <int COUNT> INLINE void settle(u32 (&pairs)[COUNT]) { EACH(i, COUNT) asm volatile("" : "+r"(pairs[i])::"memory"); }

// Starts a batch of 64 x 64 by 64 x 256, where b lies in four boxes of 64 lines. An instruction takes COLUMNS of them, and
// must fit the registers that a thread starts with.
template <int B_BY_ROW, int COLUMNS = 128> INLINE void start_wide_batch(float (&sums)[128], u64 a, u64 b, u32 batches_before) {
    begin_products();
    EACH(i, 4) EACH(part, 256 / COLUMNS) {
        // Sixteen terms further on is sixteen lines down if b is by row, and otherwise 32 bytes along each line.
        const u64 own = b + (B_BY_ROW ? LINE : 2) * i + part * COLUMNS * LINE / 16;
        start_product<COLUMNS, B_BY_ROW>(sums + part * COLUMNS / 2, a + 2 * i, own, batches_before + i > 0);
    }
    end_products();
}
