extern "C" __global__ void vector_add(const float *a, const float *b, float *sum, long long count) {
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) sum[i] = a[i] + b[i];
}
