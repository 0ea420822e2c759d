// NVRTC of version MAJOR.MINOR, with targets up to FAKE_NEWEST_TARGET. An image is only its heading.

static char ptx[128], cubin[128];
static const int targets[] = {MAJOR < 13 ? 52 : 72, 75, 80, 86, 89, 90};

int nvrtcVersion(int *major, int *minor) { *major = MAJOR; *minor = MINOR; return 0; }

int nvrtcGetNumSupportedArchs(int *count) {
    for (*count = 0; *count < 6 && targets[*count] <= setting("FAKE_NEWEST_TARGET", 90);) ++*count;
    return 0;
}

int nvrtcGetSupportedArchs(int *list) {
    int count;
    nvrtcGetNumSupportedArchs(&count);
    memcpy(list, targets, count * sizeof *list);
    return 0;
}

// Like the real one, it asks the loader for its builtins by name.
int nvrtcCompileProgram(void *program, int count, const char **options) {
    enum { INVALID_OPTION = 5, BUILTIN_OPERATION_FAILURE = 7 };
    char builtins[64];
    int target = atoi(strchr(options[0], '_') + 1);
    snprintf(builtins, sizeof builtins, "libnvrtc-builtins.so.%d.%d", MAJOR, MINOR);
    if (!dlopen(builtins, RTLD_LAZY)) return BUILTIN_OPERATION_FAILURE;
    snprintf(cubin, sizeof cubin, ".target sm_%d\n", target);
    snprintf(ptx, sizeof ptx, "// CUDA %d\n.version %d.%d\n.target sm_%d\n", MAJOR * 1000 + MINOR * 10, MAJOR - 4, MINOR, target);
    return target > setting("FAKE_NEWEST_TARGET", 90) ? INVALID_OPTION : 0;
}

int nvrtcGetLoweredName(void *program, const char *name, const char **lowered) { *lowered = name; return 0; }
int nvrtcGetPTXSize(void *program, size_t *size) { *size = strlen(ptx) + 1; return 0; }
int nvrtcGetPTX(void *program, char *image) { strcpy(image, ptx); return 0; }
int nvrtcGetCUBINSize(void *program, size_t *size) { *size = strlen(cubin) + 1; return 0; }
int nvrtcGetCUBIN(void *program, char *image) { strcpy(image, cubin); return 0; }

DOES_NOTHING(nvrtcCreateProgram) DOES_NOTHING(nvrtcAddNameExpression) DOES_NOTHING(nvrtcGetProgramLogSize)
DOES_NOTHING(nvrtcGetProgramLog)
