/* Contexts, and each thread's stack of them. */
#include "driver.h"

#define CONTEXTS 32
#define DEPTH 32

/* The primary contexts come first. A context is alive while it has references. */
static struct context contexts[CONTEXTS];
static int used = GPUS;
static unsigned long long last_id;
static __thread CUcontext stack[DEPTH];
static __thread int depth;

static CUresult check_context(CUcontext context) {
    if (!context) return CUDA_ERROR_INVALID_CONTEXT;
    for (int i = 0; i < used; i++)
        if (context == &contexts[i]) return context->references ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
    misuse("%p is not a context", (void *)context);
}

CUresult current_context(CUcontext *context) {
    *context = depth ? stack[depth - 1] : NULL;
    return check_context(*context);
}

static CUcontext retain(CUcontext context, CUdevice device) {
    if (!context->references) *context = (struct context){.device = device, .id = ++last_id};
    context->references++;
    return context;
}

static CUresult push(CUcontext context) {
    TRY(check_context(context));
    if (depth == DEPTH) misuse("a thread has pushed %d contexts and not popped them", DEPTH);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER();
    TRY(check_device(device));
    *context = retain(&contexts[device], device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    ENTER();
    TRY(check_device(device));
    CUcontext context = &contexts[device];
    if (!context->references) return CUDA_ERROR_INVALID_CONTEXT;
    if (--context->references == 0) {
        destroy_streams_of(context);
        release_memory_of(context);
    }
    return CUDA_SUCCESS;
}

/* The context is unusable until it is retained again. */
CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
    ENTER();
    TRY(check_device(device));
    destroy_streams_of(&contexts[device]);
    release_memory_of(&contexts[device]);
    contexts[device].references = 0;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    ENTER();
    TRY(check_device(device));
    *flags = 0;
    *active = contexts[device].references > 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    ENTER();
    (void)flags;
    TRY(check_device(device));
    if (used == CONTEXTS) return CUDA_ERROR_OUT_OF_MEMORY;
    *context = retain(&contexts[used++], device);
    return push(*context);
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    ENTER();
    return push(context);
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    ENTER();
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    depth--;
    if (context) *context = stack[depth];
    return CUDA_SUCCESS;
}

/* This replaces the top of the stack, or pops it if the context is null. */
CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER();
    if (context) TRY(check_context(context));
    if (depth) depth--;
    return context ? push(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER();
    *context = depth ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER();
    CUcontext context;
    TRY(current_context(&context));
    *device = context->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
    ENTER();
    TRY(context ? check_context(context) : current_context(&context));
    *id = context->id;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned *flags) {
    ENTER();
    CUcontext context;
    TRY(current_context(&context));
    *flags = context->flags;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetFlags(unsigned flags) {
    ENTER();
    CUcontext context;
    TRY(current_context(&context));
    context->flags = flags;
    return CUDA_SUCCESS;
}
