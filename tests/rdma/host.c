/* A host process with everything that a careless child would disturb. It makes two contexts, prints
 * what the second has opened, and fails if it has noticed any child.
 * With an argument it ignores SIGCHLD, and otherwise handles it. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

static const char *_Atomic noticed;
static atomic_bool is_done;

static void on_fork(void) { noticed = "a fork"; }
static void on_child(int signal) { (void)signal, noticed = "SIGCHLD"; }

/* In a copy of this process, only the output would show it. */
static void on_crash(int signal) {
    static const char text[] = "the host's handler has run\n";
    _exit(write(STDERR_FILENO, text, sizeof text - 1) > 0 ? signal : 1);
}

static void *reap(void *unused) {
    for (; !is_done; usleep(200)) {
        if (waitpid(-1, NULL, WNOHANG) != -1) noticed = "a child that wait sees";
    }
    return unused;
}

int main(int count, char **words) {
    (void)words;
    void (*for_children)(int) = count > 1 ? SIG_IGN : on_child;
    pthread_t reaper;
    signal(SIGSEGV, on_crash);
    signal(SIGCHLD, for_children);
    pthread_atfork(on_fork, NULL, NULL);
    /* An orphan would come here. */
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    pthread_create(&reaper, NULL, reap, NULL);

    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_context_h contexts[2];
    for (int i = 0; i < 2; i++) {
        if (ucp_init(&wanted, NULL, &contexts[i]) != UCS_OK) return 1;
    }
    ucp_context_print_info(contexts[1], stdout);

    is_done = 1;
    pthread_join(reaper, NULL);
    if (waitpid(-1, NULL, WNOHANG | __WALL) != -1 || errno != ECHILD) noticed = "a child that is left";
    if (signal(SIGCHLD, SIG_DFL) != for_children || signal(SIGSEGV, SIG_DFL) != on_crash) noticed = "a new action";
    if (noticed) fprintf(stderr, "the host has noticed %s\n", noticed);
    return noticed != NULL;
}
