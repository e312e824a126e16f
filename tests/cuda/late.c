/* A program that is not linked with the driver, and loads it only after it has made its worker. */
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ucp/rig.h"

static void *driver;

#define CALL(function, ...) OK(((__typeof__(&function))dlsym(driver, #function))(__VA_ARGS__))

void start_driver(void) {
    CUdevice device;
    CUcontext primary;
    CHECK(driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL));
    CALL(cuInit, 0);
    CALL(cuDeviceGet, &device, 0);
    CALL(cuDevicePrimaryCtxRetain, &primary, device);
    CALL(cuCtxPushCurrent_v2, primary);
}

static void move_device_memory(void) {
    static const size_t lengths[] = {8, 70001, LARGE};
    static char arrived[LARGE];
    for (unsigned seed = 0; seed < COUNT(lengths); seed++) {
        size_t length = lengths[seed];
        void *device;
        CALL(cuMemAlloc_v2, &device, length);
        CALL(cuMemcpy, device, (void *)pattern(seed + 100 * rank), length);
        CALL(cuStreamSynchronize, NULL);
        DONE(start_transfer((struct buffer){.data = device, .length = length}, seed, &plain));
        CALL(cuMemcpy, arrived, device, length);
        CHECK(!memcmp(arrived, pattern(seed), length));
        CALL(cuMemFree_v2, device);
    }
}

TEST(driver_loaded_after_the_worker, .unconnected = true) {
    create_worker();
    /* UCX loads the driver whether or not the process needs it. */
    if (!on_ucx) CHECK(!dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD));
    start_driver();
    connect_ranks();
    move_device_memory();
}

/* No call but the operations themselves can notice the driver. The host buffer is neither in the heap nor
 * on the stack, and its address is free for the driver to take. */
TEST(driver_loaded_between_two_messages, .unconnected = true) {
    if (access("/dev/nvidiactl", F_OK)) skip("the machine has no GPU");
    create_worker();
    connect_ranks();
    char *mapped = mmap(NULL, LARGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < 1000; i++) DONE(start_transfer((struct buffer){.data = mapped, .length = 8}, 0, &plain));
    munmap(mapped, LARGE);
    if (!on_ucx) CHECK(!dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD));
    start_driver();
    move_device_memory();
}
