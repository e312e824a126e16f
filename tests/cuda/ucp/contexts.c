/* Several GPUs and contexts, of which the library must leave the caller's current. */
#include <pthread.h>

#include "rig.h"

static const size_t lengths[] = {8, 70001, LARGE};

static struct buffer allocate_in(CUcontext owner, size_t length) {
    OK(cuCtxPushCurrent_v2(owner));
    struct buffer buffer = new_buffer(DEVICE, length);
    OK(cuCtxPopCurrent_v2(&owner));
    return buffer;
}

/* Sends, puts and gets with memory of `owner`, whichever context is current. */
static void *use_memory_of(void *owner) {
    CUcontext before = current_context();
    for (unsigned i = 0; i < COUNT(lengths); i++) {
        snprintf(situation, sizeof situation, "%zu bytes", lengths[i]);
        struct buffer buffer = allocate_in(owner, lengths[i]);
        transfer(buffer, i, &plain);
        CHECK(current_context() == before);
        struct region region = expose(buffer);
        if (rank == 0) {
            fill(buffer, 10 + i);
            OK(flushed(ucp_put_nbx(ep, buffer.data, buffer.length, region.address, region.rkey, &plain)));
            fill(buffer, 20 + i);
            DONE(ucp_get_nbx(ep, buffer.data, buffer.length, region.address, region.rkey, &plain));
        }
        withdraw(region);
        verify(buffer, 10 + i);
        free_buffer(buffer);
        CHECK(current_context() == before);
    }
    return NULL;
}

TEST(context_on_two_gpus) {
    int count;
    CUdevice second;
    CUcontext gpus[2] = {current_context()};
    OK(cuDeviceGetCount(&count));
    if (count < 2) skip("the machine has one GPU");
    OK(cuDeviceGet(&second, 1));
    OK(cuDevicePrimaryCtxRetain(&gpus[1], second));
    for (int pair = 0; pair < 4; pair++) use_memory_of(gpus[pair >> rank & 1]);
}

TEST(context_absent_in_the_thread) {
    pthread_t thread;
    OK(pthread_create(&thread, NULL, use_memory_of, current_context()));
    OK(pthread_join(thread, NULL));
}

TEST(context_of_the_caller_stays_current) {
    CUcontext primary = current_context(), own, popped;
    CUdevice device;
    OK(cuDeviceGet(&device, 0));
    OK(cuCtxCreate_v2(&own, 0, device));
    use_memory_of(own);
    use_memory_of(primary);
    /* The rest of the stack is as it was, too. */
    OK(cuCtxPopCurrent_v2(&popped));
    CHECK(popped == own);
    OK(cuCtxPopCurrent_v2(&popped));
    CHECK(popped == primary && !current_context());
    OK(cuCtxPushCurrent_v2(primary));
}

/* Each rank resets alone in turn, so that it also has open handles of memory that lives on. */
TEST(context_after_a_reset, .not_on_ucx = "UCX keeps its streams across a reset") {
    CUcontext primary = current_context();
    CUdevice device;
    OK(cuDeviceGet(&device, 0));
    for (int resetter = 0; resetter < 2; resetter++) {
        struct buffer buffer = new_buffer(DEVICE, LARGE);
        transfer(buffer, 1, &plain);
        use_memory_of(primary);
        if (rank == resetter) {
            free_buffer(buffer);
            OK(cuDevicePrimaryCtxReset_v2(device));
            OK(cuDevicePrimaryCtxRetain(&primary, device));
            buffer = new_buffer(DEVICE, LARGE);
        }
        transfer(buffer, 2, &plain);
        use_memory_of(primary);
        free_buffer(buffer);
    }
}
