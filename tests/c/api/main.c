/* Runs the tests, each in a fresh pair of processes.
 *
 *     api [--on-ucx] [--together] shm|tcp [PART-OF-A-NAME...]
 *
 * --on-ucx    The library is UCX, which shows that the tests ask for nothing but UCX's behaviour.
 * --together  All tests share one pair of processes, so that Valgrind translates the code once. */
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "rig.h"

enum { SECONDS_FOR_A_TEST = 60 };

const struct test *current;
int rank, peer_socket;
bool on_rucx = true, on_shm;

static struct test *tests, **last_test = &tests;
static char **filters;
static off_t log_offset;

void add_test(struct test *test)
{
    *last_test = test;
    last_test = &test->next;
}

void fail_at(const char *file, int line, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s:%d: %s, rank %d: ", file, line, current ? current->name : "runner", rank);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    _exit(1);
}

void equal_at(const char *file, int line, const char *text, long long got, long long expected)
{
    if (got != expected) fail_at(file, line, "%s is %lld, not %lld", text, got, expected);
}

void status_at(const char *file, int line, const char *text, int got, int expected)
{
    if (got != expected) {
        fail_at(file, line, "%s is %d (%s), not %d", text, got, ucs_status_string(got), expected);
    }
}

const char *logged(void)
{
    static char text[1 << 16];
    ssize_t length = pread(STDERR_FILENO, text, sizeof text - 1, log_offset);
    CHECK(length >= 0);
    log_offset += length;
    text[length] = '\0';
    return text;
}

static bool is_selected(const struct test *test)
{
    bool is_named = !*filters;
    for (char **filter = filters; *filter; filter++) is_named |= !!strstr(test->name, *filter);
    return is_named && (on_rucx || !test->only_rucx);
}

static void run_body(const struct test *test)
{
    if (test->solo && rank == 1) return;
    current = test;
    alarm(SECONDS_FOR_A_TEST);
    set_up();
    test->body();
    tear_down();
    if (*logged() && on_rucx && !test->logs) FAIL("the library logged something");
    alarm(0);
}

static void run_rank(const struct test *only)
{
    for (const struct test *test = tests; test; test = test->next) {
        if (only ? test == only : is_selected(test) && !test->ends_a_rank) run_body(test);
    }
    exit(0);
}

static void show_the_end(int log)
{
    char text[2000];
    off_t start = lseek(log, 0, SEEK_END) - (off_t)sizeof text;
    ssize_t length = pread(log, text, sizeof text, start > 0 ? start : 0);
    if (length > 0) fwrite(text, 1, length, stdout);
}

/* Runs one test, or all with NULL, and says whether both ranks ended as they should. */
static bool run_pair(const struct test *test)
{
    int sockets[2], logs[2];
    pid_t ranks[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    fflush(stdout);
    for (int i = 0; i < 2; i++) {
        CHECK((logs[i] = memfd_create("log", 0)) >= 0 && fcntl(logs[i], F_SETFL, O_APPEND) == 0);
        CHECK((ranks[i] = fork()) >= 0);
        if (ranks[i] == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            rank = i;
            peer_socket = sockets[i];
            close(sockets[1 - i]);
            dup2(logs[i], STDOUT_FILENO);
            dup2(logs[i], STDERR_FILENO);
            run_rank(test);
        }
    }
    close(sockets[0]);
    close(sockets[1]);

    bool passed = true;
    for (int left = 2; left > 0; left--) {
        int status, i = wait(&status) == ranks[1];
        int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
        if (!passed || status == 0) continue;
        if (i == 1 && signal == SIGKILL && test && test->ends_a_rank) continue;
        printf("FAILED %s on %s: rank %d: %s\n", test ? test->name : "together",
               on_shm ? "shm" : "tcp", i,
               signal == SIGALRM ? "it hangs" : signal ? strsignal(signal) : "a check failed");
        passed = false;
        if (left == 2) kill(ranks[1 - i], SIGKILL);
    }
    for (int i = 0; i < 2; i++) {
        if (!passed) show_the_end(logs[i]);
        close(logs[i]);
    }
    return passed;
}

int main(int argc, char **argv)
{
    bool together = false;
    (void)argc;
    for (argv++; *argv && **argv == '-'; argv++) {
        if (!strcmp(*argv, "--on-ucx")) on_rucx = false;
        else if (!strcmp(*argv, "--together")) together = true;
        else FAIL("unknown option %s", *argv);
    }
    if (!*argv || (strcmp(*argv, "shm") && strcmp(*argv, "tcp"))) FAIL("name shm or tcp");
    on_shm = !strcmp(*argv, "shm");
    filters = argv + 1;
    if (on_rucx != !!strstr(ucp_get_version_string(), "rucx")) {
        FAIL("the wrong library is loaded: %s", ucp_get_version_string());
    }
    /* UCX needs TCP for its listeners, and to notice a peer's death. */
    setenv("UCX_TLS", !on_shm ? "self,tcp" : on_rucx ? "self,shm" : "self,shm,tcp", 1);
    setenv("UCX_NET_DEVICES", "lo", 1);
    pattern(0);

    int passed = 0, failed = 0;
    for (const struct test *test = tests; test; test = test->next) {
        if (!is_selected(test) || (together && test->ends_a_rank)) continue;
        if (together || run_pair(test)) passed++;
        else failed++;
    }
    if (together && !run_pair(NULL)) return 1;
    printf("%s: %d passed, %d failed\n", on_shm ? "shm" : "tcp", passed, failed);
    return failed || !passed;
}
