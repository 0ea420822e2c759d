// NVRTC of version MAJOR.MINOR, with targets up to FAKE_NEWEST_TARGET. An image is a heading and the source.

typedef struct { char *source, ptx[128], cubin[128]; } Program;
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

int nvrtcCreateProgram(Program **program, const char *source) {
    *program = calloc(1, sizeof **program);
    (*program)->source = strdup(source);
    return 0;
}

// Like the real one, it asks the loader for its builtins by name.
int nvrtcCompileProgram(Program *program, int count, const char **options) {
    enum { INVALID_OPTION = 5, BUILTIN_OPERATION_FAILURE = 7 };
    char builtins[64];
    int target = atoi(strchr(options[0], '_') + 1);
    snprintf(builtins, sizeof builtins, "libnvrtc-builtins.so.%d.%d", MAJOR, MINOR);
    if (!dlopen(builtins, RTLD_LAZY)) return BUILTIN_OPERATION_FAILURE;
    snprintf(program->cubin, sizeof program->cubin, ".target sm_%d\n", target);
    snprintf(program->ptx, sizeof program->ptx, "// CUDA %d\n.version %d.%d\n.target sm_%d\n", MAJOR * 1000 + MINOR * 10, MAJOR - 4, MINOR, target);
    return target > setting("FAKE_NEWEST_TARGET", 90) ? INVALID_OPTION : 0;
}

int nvrtcGetLoweredName(void *program, const char *name, const char **lowered) { *lowered = name; return 0; }
int nvrtcGetPTXSize(Program *program, size_t *size) { *size = strlen(program->ptx) + strlen(program->source) + 1; return 0; }
int nvrtcGetPTX(Program *program, char *image) { strcpy(stpcpy(image, program->ptx), program->source); return 0; }
int nvrtcGetCUBINSize(Program *program, size_t *size) { *size = strlen(program->cubin) + strlen(program->source) + 1; return 0; }
int nvrtcGetCUBIN(Program *program, char *image) { strcpy(stpcpy(image, program->cubin), program->source); return 0; }

DOES_NOTHING(nvrtcAddNameExpression) DOES_NOTHING(nvrtcGetProgramLogSize) DOES_NOTHING(nvrtcGetProgramLog)
DOES_NOTHING(nvrtcDestroyProgram)
