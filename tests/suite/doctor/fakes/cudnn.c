// cuDNN of version MAJOR.MINOR.PATCH. Under another library's name, it is one that lacks every symbol.

int cudnnGetProperty(int part, int *value) { MAY_FAIL(0); *value = (int[]){MAJOR, MINOR, PATCH}[part]; return 0; }
size_t cudnnGetCudartVersion() { return setting("FAKE_CUDNN_CUDA", 12090); }

// It has one engine, for one convolution in f32 with strides of 1, no padding, and a ReLU.
enum { DIMENSIONS = 902, ID = 906, IDS = 1000, ADDRESSES = 1001, NUMERICAL_NOTES = 1303, BEHAVIOR_NOTES = 1305 };
enum { INPUT = 1, WEIGHTS = 2, OUTPUT = 5, TENSORS };
static long latest_id, extents[TENSORS][4], bound_ids[TENSORS];
static float *addresses[TENSORS];

int cudnnBackendSetAttribute(void *descriptor, int name, int type, long count, const long *values) {
    if (name == ID) latest_id = *values;
    if (name == DIMENSIONS && latest_id < TENSORS) memcpy(extents[latest_id], values, sizeof extents[0]);
    if (name == IDS) memcpy(bound_ids, values, count * sizeof *values);
    for (int at = 0; name == ADDRESSES && at < count; at++) addresses[bound_ids[at]] = (float *)values[at];
    return 0;
}

int cudnnBackendGetAttribute(void *descriptor, int name, int type, long room, long *count) {
    *count = name != NUMERICAL_NOTES && name != BEHAVIOR_NOTES;
    return 0;
}

int cudnnBackendExecute() {
    MAY_FAIL(0);
    long *x = extents[INPUT], *w = extents[WEIGHTS], *y = extents[OUTPUT], row = w[3] * w[1];
    for (long at = 0; at < y[1] * y[2] * y[3]; at++) {
        long filter = at % y[1], pixel = at / y[1];
        float *corner = addresses[INPUT] + (pixel / y[3] * x[3] + pixel % y[3]) * x[1], sum = 0;
        for (long tap = 0; tap < w[2] * row; tap++) {
            sum += addresses[WEIGHTS][filter * w[2] * row + tap] * corner[tap / row * x[3] * x[1] + tap % row];
        }
        addresses[OUTPUT][at] = sum > 0 ? sum : 0;
    }
    return 0;
}

DOES_NOTHING(cudnnCreate) DOES_NOTHING(cudnnDestroy) DOES_NOTHING(cudnnSetStream) DOES_NOTHING(cudnnBackendFinalize)
DOES_NOTHING(cudnnBackendCreateDescriptor) DOES_NOTHING(cudnnBackendDestroyDescriptor)
