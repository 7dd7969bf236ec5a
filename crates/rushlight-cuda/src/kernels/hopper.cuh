// Hopper's barriers and tile copies. Shared memory goes by 32-bit addresses.

constexpr u32 GROUP = 4 * WARP;

struct alignas(64) TensorMap { u64 opaque[16]; };

// A phase of the barrier ends once it has had this many arrivals and all the bytes that those expect. The next phase
// then begins by itself, so a waiter names the phase that it waits for by its parity.
INLINE void start_barrier(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

// A fresh barrier counts as having ended a phase of parity 1.
INLINE void wait_for(u32 barrier, u32 parity) {
    u32 has_ended;
    do {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(has_ended) : "r"(barrier), "r"(parity) : "memory");
    } while (!has_ended);
}

INLINE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

// Arrives at the barrier with this address in either block of the cluster.
INLINE void arrive_in_block(u32 barrier, u32 block) {
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there]; }"
                 ::"r"(barrier), "r"(block) : "memory");
}

// The copies that name this barrier count its bytes off as they land.
INLINE void arrive_and_expect(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// The place in a ring of buffers, and the parity of its barriers, which flips with each lap. A reader waits for
// `parity`. The writer waits for `parity ^ 1`, which is the readers' lap before, and so passes at once in its first
// lap.
template <u32 SIZE> struct Ring {
    u32 stage = 0, parity = 0;
    INLINE void advance() {
        if (++stage == SIZE) stage = 0, parity ^= 1;
    }
};

// Counts towards a `meet_at_barrier` of other warps, and does not wait.
INLINE void arrive_at_barrier(u32 barrier, u32 threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

INLINE void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// What lies outside the matrix arrives as zeros.
INLINE void copy_tile(u32 to, const TensorMap& map, u32 inner, u32 outer, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(&map), "r"(inner), "r"(outer), "r"(barrier) : "memory");
}

INLINE void copy_tile(u32 to, const TensorMap& map, u32 lane, u32 position, u32 head, u32 entry, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
                 ::"r"(to), "l"(&map), "r"(lane), "r"(position), "r"(head), "r"(entry), "r"(barrier) : "memory");
}

INLINE void copy_bytes(u32 to, const void* from, u32 bytes, u32 barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// To the same address and barrier in both blocks of the cluster. The mask 3 has a bit for each.
INLINE void copy_tile_to_both(u32 to, const TensorMap& map, u32 inner, u32 outer, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(&map), "r"(inner), "r"(outer), "r"(barrier), "h"((u16)3) : "memory");
}

// Starts to store a tile that the cache should drop first. What lies outside the matrix is left out.
INLINE void stream_tile_out(const TensorMap& map, u32 inner, u32 outer, u32 from) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; "
                 "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2}], [%3], policy; "
                 "cp.async.bulk.commit_group; }"
                 ::"l"(&map), "r"(inner), "r"(outer), "r"(from) : "memory");
}

// Waits until all but the latest few of the thread's tiles have left shared memory.
template <int PENDING> INLINE void wait_until_stores_have_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

INLINE void prefetch_tile(const TensorMap& map, u32 lane, u32 position, u32 head, u32 entry) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global.tile [%0, {%1, %2, %3, %4}];"
                 ::"l"(&map), "r"(lane), "r"(position), "r"(head), "r"(entry));
}

// For a warpgroup that starts with 128 to 168 registers a thread, and wants at most 128 or at least as many.
template <int COUNT> INLINE void take_registers() {
    if constexpr (COUNT > 128) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
    else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Writes a warp's 16 x 16 block, from four pairs in the order of eight sums. The address that a lane gives has nothing
// to do with the pairs that it holds: it is that of row `lane % 16` in the half `lane / 16`.
INLINE void store_block(u32 to, const u32 (&pairs)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(to), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

INLINE void load_shared(u32 (&words)[4], u32 from) {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(from) : "memory");
}
