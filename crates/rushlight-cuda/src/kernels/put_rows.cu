// A thread moves one Unit of a row. The number of rows is a parameter, so that a cache that grows keeps its kernel.
extern "C" __global__ void __launch_bounds__(THREADS) $name(Unit* target, const i32* indices, const Unit* values, u64 rows, u64 count, u64* fault) {
    let_next_start();
    await_earlier();
    const u64 at = (u64)blockIdx.x * THREADS + threadIdx.x;
    if (at >= count * UNITS) return;
    const Unit value = values[at];
    const i32 index = indices[at / UNITS];
    if (index >= 0 && check_index(index, rows, true, fault) == index) target[index * UNITS + at % UNITS] = value;
}
