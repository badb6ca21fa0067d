/* Stands in for libcuda and libnvidia-ml, with two GPUs. Files in $FAKE_DRIVER, each holding a number, set its faults.
 * Those of a single GPU strike the second. */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int knob(const char *name, int value) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_DRIVER"), name);
    FILE *file = fopen(path, "r");
    if (file) {
        if (fscanf(file, "%d", &value) != 1) abort();
        fclose(file);
    }
    return value;
}

static __thread intptr_t current; /* the GPU's index plus 1 */
static int is_initialized;

int cuInit(unsigned flags) {
    while (knob("hang", 0)) pause();
    if (knob("crash", 0)) raise(SIGKILL);
    is_initialized = 1;
    return knob("init", 0);
}
int cuGetErrorName(int code, const char **name) { *name = code == 214 ? "CUDA_ERROR_ECC_UNCORRECTABLE" : NULL; return 0; }
int cuDeviceGetCount(int *count) { *count = knob("count", 2); return is_initialized ? 0 : 3; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetPCIBusId(char *id, int size, int device) { snprintf(id, size, "0000:0%d:00.0", device); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = attribute == 20 ? knob("mode", 0) : 0; return 0; }
int cuDevicePrimaryCtxRetain(intptr_t *context, int device) { *context = device + 1; return device ? knob("context", 0) : 0; }
int cuCtxSetCurrent(intptr_t context) { current = context; return 0; }
int cuMemAlloc_v2(void **memory, size_t size) { *memory = malloc(size); return current ? 0 : 201; }
int cuMemsetD32_v2(uint32_t *memory, uint32_t value, size_t words) {
    while (words--) memory[words] = value;
    if (current == 2) memory[1000] |= knob("stuck_bits", 0);
    return 0;
}
int cuModuleLoadData(intptr_t *module, const char *text) { *module = 1; return knob("compiler", 0); }
int cuModuleGetFunction(intptr_t *function, intptr_t module, const char *name) { *function = 1; return 0; }
int cuLaunchKernel(intptr_t function, unsigned blocks, unsigned y, unsigned z, unsigned threads, unsigned ty, unsigned tz,
                   unsigned shared, void *stream, uint32_t ***arguments, void *extra) {
    for (unsigned at = current == 2 && knob("idle_thread", 0); at < blocks * threads; at++) (*arguments[0])[at] ^= ~0u;
    return 0;
}
int cuMemcpyDtoH_v2(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }

int nvmlInit_v2(void) { return knob("nvml_init", 0); }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetMigMode(intptr_t handle, unsigned *mode, unsigned *pending) { *mode = knob("mig", 0); return 0; }
