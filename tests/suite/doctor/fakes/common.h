// Shared by the fake libraries. Their "device memory" is the host's, and all work is done at once.

#include <dlfcn.h>
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int setting(const char *name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

// FAKE_FAULT is "FUNCTION EFFECT [DEVICE]", and the effect is a status, "crash" or "hang".
static int fault(const char *function, int device) {
    char name[64], effect[16];
    int victim = device;
    if (!getenv("FAKE_FAULT") || sscanf(getenv("FAKE_FAULT"), "%63s %15s %d", name, effect, &victim) < 2) return 0;
    if (strcmp(name, function) || victim != device) return 0;
    if (!strcmp(effect, "crash")) raise(SIGKILL);
    while (!strcmp(effect, "hang")) pause();
    return atoi(effect);
}

#define MAY_FAIL(device) do { int status = fault(__func__, device); if (status) return status; } while (0)
#define DOES_NOTHING(name) int name() { return fault(#name, 0); }

// cudaDataType's numbers.
enum { F32 = 0, F64 = 1, F16 = 2, I8 = 3, I32 = 10, BF16 = 14, F8E4M3 = 28 };

static double small_float(unsigned bits, int exponent_bits, int fraction_bits) {
    int exponent = bits >> fraction_bits & ((1 << exponent_bits) - 1), bias = (1 << (exponent_bits - 1)) - 1;
    double size = ldexp((bits & ((1 << fraction_bits) - 1)) + (1 << fraction_bits), exponent - bias - fraction_bits);
    return (bits >> (exponent_bits + fraction_bits) ? -1 : 1) * (exponent ? size : 0);
}

// Only zeros and normal numbers that fit exactly occur.
static double load(const void *base, int type, long at) {
    switch (type) {
    case F32: return ((float *)base)[at];
    case F64: return ((double *)base)[at];
    case I8: return ((int8_t *)base)[at];
    case I32: return ((int32_t *)base)[at];
    case F16: return small_float(((uint16_t *)base)[at], 5, 10);
    case BF16: return small_float(((uint16_t *)base)[at], 8, 7);
    default: return small_float(((uint8_t *)base)[at], 4, 3);
    }
}

static void store(void *base, int type, long at, double value) {
    union { float number; uint32_t bits; } single = {value};
    uint32_t half = (single.bits >> 16 & 0x8000) | (value ? ((single.bits & 0x7fffffff) >> 13) - (112 << 10) : 0);
    switch (type) {
    case F32: ((float *)base)[at] = value; break;
    case F64: ((double *)base)[at] = value; break;
    case I32: ((int32_t *)base)[at] = value; break;
    case F16: ((uint16_t *)base)[at] = half; break;
    default: ((uint16_t *)base)[at] = single.bits >> 16;
    }
}
