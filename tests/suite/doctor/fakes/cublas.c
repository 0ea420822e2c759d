// cuBLAS of version MAJOR.MINOR.PATCH.

int fake_gemm(const void *, int, int, long, const void *, int, int, long, void *, int, long, long, long);

int cublasGetProperty(int part, int *value) { *value = (int[]){MAJOR, MINOR, PATCH}[part]; return 0; }

int cublasGemmStridedBatchedEx(void *handle, int trans_a, int trans_b, int m, int n, int k, void *alpha, void *a, int a_type,
                               int a_pitch, long a_stride, void *b, int b_type, int b_pitch, long b_stride, void *beta,
                               void *c, int type) {
    enum { NOT_SUPPORTED = 15 };
    return a_type == F8E4M3 ? NOT_SUPPORTED : fake_gemm(a, a_type, trans_a, a_pitch, b, b_type, trans_b, b_pitch, c, type, m, n, k);
}

DOES_NOTHING(cublasCreate_v2) DOES_NOTHING(cublasDestroy_v2) DOES_NOTHING(cublasSetStream_v2)
DOES_NOTHING(cublasSetWorkspace_v2) DOES_NOTHING(cublasSetMathMode)
