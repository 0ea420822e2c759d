// A driver with FAKE_DEVICES cards of FAKE_SM. It does enough for the self-test and a plain GEMM.

// GEMMs are numbered as they come. Nodes, streams and events know the latest one that is sure to have ended before them.
typedef struct Node { void (*run)(void *); struct Node *next; int follows; char arguments[2048]; } Node;
typedef struct { Node *first, *last; int gemms, follows, has_overlap; } Graph;
typedef struct { int follows; } Stream;
typedef struct { int follows; double clock; } Event;

static Graph *capture;
static int current, gemms, synchronized;

// The fake cuBLASLt advances this by the seconds that its GEMMs would take on the card that it poses as.
double fake_clock;
// While this is set, the GEMM that runs may overlap another.
int fake_overlap;

static void order_gemm(Stream *stream) {
    fake_overlap = stream->follows < gemms && synchronized < gemms;
    stream->follows = ++gemms;
}

// The fake cuBLASLt calls this before it enqueues a GEMM.
void fake_begin_gemm(Stream *stream) {
    if (!capture) return order_gemm(stream);
    capture->has_overlap |= capture->follows < capture->gemms;
    capture->follows = ++capture->gemms;
}

// The fake cuBLASLt calls this too.
void fake_enqueue(void (*run)(void *), void *arguments, size_t size) {
    if (!capture) return run(arguments);
    Node *node = calloc(1, sizeof *node);
    node->run = run;
    node->follows = capture->follows;
    memcpy(node->arguments, arguments, size);
    capture->last = *(capture->last ? &capture->last->next : &capture->first) = node;
}

// Like the real driver, it stops at the first entry that names no card.
static int visible(void) {
    int present = setting("FAKE_DEVICES", 1), count = 0;
    if (!getenv("CUDA_VISIBLE_DEVICES")) return present;
    for (char *entry = strtok(strdup(getenv("CUDA_VISIBLE_DEVICES")), ","); entry; entry = strtok(0, ","), count++) {
        int is_number = *entry >= '0' && *entry <= '9' && atoi(entry) < present;
        if (!is_number && strncmp(entry, "GPU-0", 5) && strncmp(entry, "MIG-0", 5)) break;
    }
    return count;
}

int cuDriverGetVersion(int *version) { MAY_FAIL(0); *version = setting("FAKE_CUDA", 12040); return 0; }
int cuInit(unsigned flags) { MAY_FAIL(0); return visible() ? 0 : 100; }
int cuGetErrorName(int status, const char **text) { *text = "CUDA_ERROR_FAKE"; return 0; }
int cuGetErrorString(int status, const char **text) { *text = "a fake error"; return 0; }
int cuDeviceGetCount(int *count) { *count = visible(); return 0; }
int cuDeviceGet(int *device, int ordinal) { MAY_FAIL(ordinal); *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int length, int device) { snprintf(name, length, "Fake \x1b GPU"); return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0, 16); uuid[0] = setting("FAKE_MIG", 0); uuid[15] = device; return 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { KILOHERTZ = 13, PROCESSORS = 16, INTEGRATED = 18, COMPUTE_MODE = 20, SM_MAJOR = 75, SM_MINOR = 76 };
    int sm = setting("FAKE_SM", 90);
    *value = attribute == SM_MAJOR ? sm / 10 : attribute == SM_MINOR ? sm % 10 : 1000;
    if (attribute == PROCESSORS || attribute == KILOHERTZ) *value = setting("FAKE_SCALE", 1000);
    if (attribute == INTEGRATED) *value = setting("FAKE_INTEGRATED", 0);
    if (attribute == COMPUTE_MODE) *value = setting("FAKE_MODE", 0);
    return 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device) { MAY_FAIL(device); current = device; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = 100 << 20; *total = 1 << 30; return 0; }
int cuMemPoolCreate(void **pool) { MAY_FAIL(current); *pool = pool; return 0; }
int cuMemAlloc_v2(void **address, size_t size) { *address = calloc(1, size); return 0; }
int cuMemFree_v2(void *address) { free(address); return 0; }

int cuMemAllocFromPoolAsync(void **address, size_t size, void *pool) {
    enum { INVALID_VALUE = 1 };
    MAY_FAIL(current);
    return pool ? cuMemAlloc_v2(address, size) : INVALID_VALUE;
}

int cuMemFreeAsync(void *address) { free(address); return 0; }
int cuMemAllocHost_v2(void **address, size_t size) { *address = calloc(1, size); return 0; }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size) { MAY_FAIL(current); memcpy(to, from, size); return 0; }

// Here a fault is silent: the copy is lost.
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size) {
    if (!fault(__func__, current)) memcpy(to, from, size);
    return 0;
}

int cuStreamCreate(Stream **stream) { *stream = calloc(1, sizeof **stream); return 0; }
int cuStreamSynchronize(Stream *stream) { synchronized = fmax(synchronized, stream->follows); return 0; }
int cuStreamWaitEvent(Stream *stream, Event *event) { stream->follows = fmax(stream->follows, event->follows); return 0; }
int cuEventCreate(Event **event) { *event = calloc(1, sizeof **event); return 0; }
int cuEventRecord(Event *event, Stream *stream) { *event = (Event){stream->follows, fake_clock}; return 0; }

// No GEMM seems to end while the file FAKE_STALL exists, so that later work takes other streams.
int cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    enum { NOT_READY = 600 };
    if (end->follows > synchronized && getenv("FAKE_STALL") && !access(getenv("FAKE_STALL"), F_OK)) return NOT_READY;
    synchronized = fmax(synchronized, end->follows);
    *milliseconds = fmax(1, 1e3 * (end->clock - start->clock));
    return 0;
}

int cuStreamUpdateCaptureDependencies(Stream *stream, Node **nodes, size_t count) {
    for (capture->follows = 0; count--;) capture->follows = fmax(capture->follows, nodes[count]->follows);
    return 0;
}

int cuStreamBeginCapture_v2() { capture = calloc(1, sizeof *capture); return 0; }
int cuStreamEndCapture(void *stream, Graph **graph) { *graph = capture; capture = 0; return 0; }
int cuGraphInstantiateWithFlags(Graph **instance, Graph *graph) { *instance = malloc(sizeof *graph); **instance = *graph; return 0; }
int cuGraphExecUpdate_v2(Graph *instance, Graph *graph) { *instance = *graph; return 0; }
int cuGraphNodeGetType(Node *node, int *type) { enum { EMPTY = 5 }; *type = EMPTY; return 0; }
int cuGraphNodeGetDependencies(Node *node, Node **nodes, size_t *count) { *count = 0; return 0; }

int cuStreamGetCaptureInfo_v2(void *stream, int *status, void *id, void *graph, Node ***nodes, size_t *count) {
    *nodes = &capture->last;
    *count = capture->last != 0;
    return 0;
}

int cuGraphLaunch(Graph *instance, Stream *stream) {
    MAY_FAIL(current);
    if (instance->gemms) order_gemm(stream);
    fake_overlap |= instance->has_overlap;
    for (Node *node = instance->first; node; node = node->next) node->run(node->arguments);
    return 0;
}

// It refuses what the real one would: a target past the card, and PTX past the driver.
int cuModuleLoadDataEx(void **module, const char *image) {
    MAY_FAIL(current);
    int is_ptx = strstr(image, ".version ") != 0;
    *module = strdup(image);
    if (is_ptx && setting("CUDA_DISABLE_PTX_JIT", 0)) return 223;
    if (is_ptx && setting("FAKE_NEEDS_JIT", 0) && !dlopen("libnvidia-ptxjitcompiler.so.1", RTLD_LAZY | RTLD_NOLOAD)) return 221;
    const char *target = strstr(image, ".target sm_"), *origin = strstr(image, "// CUDA ");
    if (target && atoi(target + 11) > setting("FAKE_SM", 90)) return 218;
    return origin && atoi(origin + 8) > setting("FAKE_CUDA", 12040) ? 222 : 0;
}

// A function is its module's image, which holds its source.
int cuModuleGetFunction(void **function, void *module) { *function = module; return 0; }

// These are the arguments of a generated kernel that reads one dense tensor and writes another. Any other does nothing.
typedef struct { int steps; void *input, *output; } Arguments;
typedef struct { int first_blocks[32]; Arguments members[32]; } Batch;
typedef struct { Arguments arguments; int width, input_type, output_type, is_relu; } Pointwise;

static int type_of(const char *source, const char *field) {
    static const struct { const char *name; int type; } types[] =
        {{"double", F64}, {"float", F32}, {"F16", F16}, {"BF16", BF16}, {"signed char", F8E4M3}};
    for (int at = 0; at < 5; at++) {
        char declaration[64];
        snprintf(declaration, sizeof declaration, " %s * %s", types[at].name, field);
        if (strstr(source, declaration)) return types[at].type;
    }
    return -1;
}

static void pointwise(void *work) {
    Pointwise *loop = work;
    for (long at = 0; at < loop->arguments.steps * loop->width; at++) {
        double value = load(loop->arguments.input, loop->input_type, at);
        store(loop->arguments.output, loop->output_type, at, loop->is_relu && value < 0 ? 0 : value);
    }
}

int cuLaunchKernel(const char *source, unsigned blocks, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void *stream, void **parameters) {
    MAY_FAIL(current);
    int input_type = type_of(source, "buffer_8;"), output_type = type_of(source, "buffer_16;\n}");
    if (!strstr(source, "KERNEL pointwise_") || input_type < 0 || output_type < 0) return 0;
    int width = atoi(strstr(source, "WIDTH = ") + strlen("WIDTH = "));
    Batch alone = {{0, -1}, {*(Arguments *)parameters[0]}}, *batch = strstr(source, "MEMBERS") ? parameters[0] : &alone;
    for (int member = 0; member < 32 && batch->first_blocks[member] >= 0; member++) {
        Pointwise loop = {batch->members[member], width, input_type, output_type, strstr(source, "Relu<") != 0};
        fake_enqueue(pointwise, &loop, sizeof loop);
    }
    return 0;
}

DOES_NOTHING(cuCtxSetCurrent) DOES_NOTHING(cuMemHostRegister_v2) DOES_NOTHING(cuMemHostUnregister)
DOES_NOTHING(cuMemPoolDestroy) DOES_NOTHING(cuMemPoolSetAttribute)
DOES_NOTHING(cuMemPoolGetAttribute) DOES_NOTHING(cuMemPoolTrimTo) DOES_NOTHING(cuMemFreeHost)
DOES_NOTHING(cuMemsetD8Async) DOES_NOTHING(cuStreamDestroy_v2)
DOES_NOTHING(cuEventDestroy_v2) DOES_NOTHING(cuGraphDestroy)
DOES_NOTHING(cuGraphExecDestroy) DOES_NOTHING(cuGraphKernelNodeGetParams_v2) DOES_NOTHING(cuModuleUnload)
DOES_NOTHING(cuGraphExecKernelNodeSetParams_v2) DOES_NOTHING(cuFuncGetAttribute) DOES_NOTHING(cuFuncSetAttribute)
DOES_NOTHING(cuLinkCreate_v2) DOES_NOTHING(cuLinkAddData_v2) DOES_NOTHING(cuLinkComplete) DOES_NOTHING(cuLinkDestroy)
