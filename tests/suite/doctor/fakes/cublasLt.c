// cuBLASLt of version MAJOR.MINOR.PATCH. It multiplies one pair of column-major matrices, and no more.

typedef struct { int type; uint64_t rows, columns; int64_t pitch; } Layout;
typedef struct { const void *address; int type, is_transposed; long pitch; } Operand;
typedef struct { Operand a, b, result; long m, n, k; } Product;

static double element(Operand *matrix, long row, long column) {
    return load(matrix->address, matrix->type, matrix->is_transposed ? row * matrix->pitch + column : column * matrix->pitch + row);
}

static void *of_driver(const char *name) { return dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name); }

static void multiply(void *arguments) {
    Product *product = arguments;
    // Here a fault is silent: results of that type are a little off.
    int is_off = fault("multiply", product->a.type) || (*(int *)of_driver("fake_overlap") && fault("overlap", 0));
    // With FAKE_SLOW_TYPE, a multiplication takes 0.25 µs, and nine times as long in that type.
    int slowness = !getenv("FAKE_SLOW_TYPE") ? 0 : product->a.type == setting("FAKE_SLOW_TYPE", 0) ? 9 : 1;
    *(double *)of_driver("fake_clock") += 0.25e-6 * slowness * product->m * product->n * product->k;
    // Decoding an element takes far longer than multiplying it, so each is decoded once.
    long k = product->k;
    double *left = malloc((product->n + 1) * k * sizeof(double)), *rights = left + k;
    for (long at = 0; at < product->n * k; at++) rights[at] = element(&product->b, at % k, at / k);
    for (long row = 0; row < product->m; row++) {
        for (long at = 0; at < k; at++) left[at] = element(&product->a, row, at);
        for (long column = 0; column < product->n; column++) {
            double sum = is_off;
            for (long at = 0; at < k; at++) sum += left[at] * rights[column * k + at];
            store((void *)product->result.address, product->result.type, column * product->result.pitch + row, sum);
        }
    }
    free(left);
}

// The fake cuBLAS calls this, and so needs this file, as the real one does.
int fake_gemm(const void *a, int a_type, int trans_a, long a_pitch, const void *b, int b_type, int trans_b, long b_pitch,
              void *result, int type, long m, long n, long k) {
    Product product = {{a, a_type, trans_a, a_pitch}, {b, b_type, trans_b, b_pitch}, {result, type, 0, m}, m, n, k};
    void (*enqueue)(void (*)(void *), void *, size_t) = of_driver("fake_enqueue");
    enqueue(multiply, &product, sizeof product);
    return 0;
}

size_t cublasLtGetVersion(void) { fault(__func__, 0); return MAJOR * 10000 + MINOR * 100 + PATCH; }
size_t cublasLtGetCudartVersion(void) { return MAJOR * 1000 + MINOR * 10; }
int cublasLtMatmulDescCreate(int **attributes) { *attributes = calloc(64, sizeof(int)); return 0; }
int cublasLtMatmulDescSetAttribute(int *attributes, int which, int *value) { attributes[which] = *value; return 0; }

int cublasLtMatrixLayoutCreate(Layout **layout, int type, uint64_t rows, uint64_t columns, int64_t pitch) {
    *layout = malloc(sizeof **layout);
    **layout = (Layout){type, rows, columns, pitch};
    return 0;
}

static uint64_t offered_workspace;

int cublasLtMatmulPreferenceSetAttribute(void *preference, int which, uint64_t *value) {
    enum { MAX_WORKSPACE_BYTES = 1 };
    if (which == MAX_WORKSPACE_BYTES) offered_workspace = *value;
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    // With FAKE_SPLITS it chooses algorithm 66, with up to that many splits of k. Each takes 1 KiB of workspace.
    struct { int settings[16]; size_t workspace; } *result = results;
    int splits = fmax(1, fmin(setting("FAKE_SPLITS", 1), offered_workspace >> 10));
    result->settings[0] = getenv("FAKE_SPLITS") ? 66 : 0;
    result->settings[2] = splits;
    result->workspace = splits > 1 ? splits << 10 : 0;
    *found = 1;
    return 0;
}

int cublasLtMatmulAlgoConfigGetAttribute(int *algorithm, int which, int *value) { *value = algorithm[which]; return 0; }

int cublasLtMatmul(void *handle, int *attributes, void *alpha, void *a, Layout *of_a, void *b, Layout *of_b, void *beta,
                   void *c, Layout *of_c, void *d, Layout *of_d, int *algorithm, void *workspace, size_t size, void *stream) {
    enum { TRANSA = 3, TRANSB = 4 };
    void (*begin_gemm)(void *) = of_driver("fake_begin_gemm");
    MAY_FAIL(0);
    begin_gemm(stream);
    long k = attributes[TRANSA] ? of_a->rows : of_a->columns;
    if (algorithm[0] == 66 && k / algorithm[2] % 64 == 0) k -= k % algorithm[2];
    return fake_gemm(a, of_a->type, attributes[TRANSA], of_a->pitch, b, of_b->type, attributes[TRANSB], of_b->pitch, d,
                     of_d->type, of_d->rows, of_d->columns, k);
}

DOES_NOTHING(cublasLtCreate) DOES_NOTHING(cublasLtDestroy) DOES_NOTHING(cublasLtMatmulDescDestroy)
DOES_NOTHING(cublasLtMatrixLayoutDestroy) DOES_NOTHING(cublasLtMatrixLayoutSetAttribute)
DOES_NOTHING(cublasLtMatmulPreferenceCreate) DOES_NOTHING(cublasLtMatmulPreferenceDestroy)
