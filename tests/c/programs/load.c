/* `load LIBRARY`: loading it starts no thread, opens no file and handles no signal. Unloading leaves
 * it in place, since its threads and exit handlers may outlive a plug-in that used it. */
#include <dirent.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

struct state {
    int threads, descriptors;
    void (*handlers[NSIG])(int);
};

static int count_entries(const char *path)
{
    DIR *folder = opendir(path);
    int count = 0;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static struct state observe(void)
{
    struct state state = {count_entries("/proc/self/task"), count_entries("/proc/self/fd"), {0}};
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (sigaction(number, NULL, &action) == 0) state.handlers[number] = action.sa_handler;
    }
    return state;
}

int main(int argc, char **argv)
{
    struct state before = observe();
    void *library = dlopen(argv[argc - 1], RTLD_NOW);
    if (!library) return puts(dlerror()), 1;
    struct state after = observe();
    if (memcmp(&before, &after, sizeof before)) return puts("loading has changed the process"), 1;
    if (!dlsym(library, "ucs_status_string")) return puts(dlerror()), 1;
    dlclose(library);
    if (!dlopen(argv[argc - 1], RTLD_NOW | RTLD_NOLOAD)) return puts("it was unloaded"), 1;
    return 0;
}
