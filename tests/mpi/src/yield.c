/* A preload that gives up the core when the library has nothing to do. MPICH never does that itself,
 * and with more ranks than cores each message would wait for a time slice to run out. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>

static unsigned (*progress)(void *worker);

__attribute__((constructor)) static void find_progress(void) {
    progress = dlsym(RTLD_NEXT, "ucp_worker_progress");
}

unsigned ucp_worker_progress(void *worker) {
    unsigned events = progress(worker);
    if (!events) sched_yield();
    return events;
}
