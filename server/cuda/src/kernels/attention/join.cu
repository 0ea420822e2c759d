// Joins what attend.cu has gathered from the parts of the keys, in their order. A block takes one query, and a thread one column.

extern "C" __global__ void __launch_bounds__(WIDTH) KERNEL(const Arguments arguments) {
    int column = threadIdx.x;
    if (column >= arguments.width) return;
    const Partial *partials = arguments.partials + i64(blockIdx.x) * arguments.parts;

    float most = HIDDEN;
#pragma unroll 8
    for (int part = 0; part < arguments.parts; part++) most = fmaxf(most, partials[part].most);
    float base = most == HIDDEN ? 0 : most;
    float total = 0;
    float mixed = 0;
#pragma unroll 8
    for (int part = 0; part < arguments.parts; part++) {
        float weight = __expf(partials[part].most - base);
        total += weight * partials[part].total;
        mixed += weight * partials[part].mixed[column];
    }

    unsigned query = blockIdx.x % arguments.queries;
    unsigned head = blockIdx.x / arguments.queries % arguments.heads;
    unsigned batch = blockIdx.x / arguments.queries / arguments.heads;
    unsigned short *row = arguments.output.start + arguments.output.offset(batch, head) + query * arguments.output.row_stride;
    put(reinterpret_cast<Element *>(row)[column], mixed * share_of(total));
}
