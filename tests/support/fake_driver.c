/* Stands in for libcuda.so.1. It is compiled against the real cuda.h, so its functions have the
   real names and signatures. A launch prints what it was given, and `axpy` runs on the host. */
#include <cuda.h>
#include <stdio.h>
#include <string.h>

struct CUfunc_st { char name[256]; int shared_limit; };

static struct CUfunc_st functions[16];
static int count, depth, started;

CUresult cuInit(unsigned flags) { fputs("cuInit\n", stderr); started = 1; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { depth--; return CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int *devices) {
    *devices = 1;
    return started ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *active = started;
    return CUDA_SUCCESS;
}

int fault; /* What the next wait finds. */

CUresult cuCtxSynchronize(void) {
    CUresult found = depth == 1 ? fault : CUDA_ERROR_INVALID_CONTEXT;
    fault = CUDA_SUCCESS;
    return found;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = (CUcontext)&depth;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    depth++;
    return context == (CUcontext)&depth ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_NO_BINARY_FOR_GPU ? "no kernel image" : "invalid argument";
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    const unsigned char *elf = image;
    if (depth != 1) return CUDA_ERROR_INVALID_CONTEXT;
    if (memcmp(elf, "\177ELF", 4)) return CUDA_ERROR_INVALID_IMAGE;
    *module = (CUmodule)image;
    /* The architecture is in the header's flags: in the first byte, or since CUDA 13 the second. */
    return elf[48] == 90 || elf[49] == 90 ? CUDA_SUCCESS : CUDA_ERROR_NO_BINARY_FOR_GPU;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    if (memcmp(module, "\177ELF", 4)) return CUDA_ERROR_INVALID_HANDLE;
    *function = &functions[count++];
    strcpy((*function)->name, name);
    (*function)->shared_limit = 48 << 10;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) function->shared_limit = value;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream, void **args,
                        void **extra) {
    if (depth != 1) return CUDA_ERROR_INVALID_CONTEXT;
    if (extra || bx * by * bz > 1024 || shared > function->shared_limit)
        return CUDA_ERROR_INVALID_VALUE;
    printf("%s<<<(%u,%u,%u), (%u,%u,%u), %u, %p>>>\n", function->name, gx, gy, gz, bx, by, bz,
           shared, (void *)stream);
    if (strstr(function->name, "axpy")) {
        float a = *(float *)args[0], *x = *(float **)args[1], *y = *(float **)args[2];
        for (int i = 0; i < *(int *)args[3]; i++) y[i] += a * x[i];
    }
    return CUDA_SUCCESS;
}
