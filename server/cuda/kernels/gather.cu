// Rows by their indices. No index can make it read outside the data.

#include "elements.cuh"

// Mirrors gather.rs. A row is moved in units of the largest size that divides it.
struct Arguments {
    u64 output, data, indices;
    u64 *status;
    u64 units, units_per_row, count;
    i64 extent;
    u64 check;
    int unit_bytes, index_dtype;
};

extern "C" __global__ void gather(const Arguments arguments) {
    u64 threads = u64(gridDim.x) * blockDim.x;
    for (u64 unit = u64(blockIdx.x) * blockDim.x + threadIdx.x; unit < arguments.units; unit += threads) {
        u64 row = unit / arguments.units_per_row, within = unit - row * arguments.units_per_row;
        u64 outer = row / arguments.count, position = row - outer * arguments.count;
        i64 index = arguments.index_dtype == I32 ? ((const int *)arguments.indices)[position] : ((const i64 *)arguments.indices)[position];
        bool is_inside = index >= -arguments.extent && index < arguments.extent;
        if (!is_inside && within == 0 && atomicCAS(arguments.status, 0, arguments.check + 1) == 0) arguments.status[1] = index;

        u64 source = (outer * arguments.extent + index + (index < 0 ? arguments.extent : 0)) * arguments.units_per_row + within;
#define MOVE ((T *)arguments.output)[unit] = is_inside ? ((const T *)arguments.data)[source] : T()
        if (arguments.unit_bytes == 16) {
            typedef uint4 T;
            MOVE;
        } else BY_SIZE(arguments.unit_bytes, MOVE)
    }
}
