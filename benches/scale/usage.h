/* What a process holds of the machine, in bytes and descriptors, as the kernel tells it. */
#pragma once

#include <dirent.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct usage {
    /* Private memory, page tables, and shared pages divided among those who map them, but no code.
     * It adds up over processes. */
    long memory;
    /* The same with the whole of each shared page, as in a resident size. */
    long resident;
    /* What of the heap is in use. */
    long allocated;
    long descriptors, mappings;
};

static inline void need(int holds, const char *what) {
    if (!holds) fprintf(stderr, "cannot %s\n", what), _Exit(1);
}

static inline struct usage usage(void) {
    struct mallinfo2 heap = mallinfo2();
    struct usage now = {.allocated = heap.uordblks + heap.hblkhd};
    char line[4096], rights[5] = "";
    long kib;
    FILE *maps = fopen("/proc/self/smaps", "r"), *status = fopen("/proc/self/status", "r");
    need(maps && status, "read /proc/self");
    while (fgets(line, sizeof line, maps)) {
        now.mappings += sscanf(line, "%*x-%*x %4s", rights) == 1;
        int is_shared = rights[3] == 's';
        if (sscanf(line, is_shared ? "Pss: %ld" : "Anonymous: %ld", &kib) == 1) now.memory += kib << 10;
        if (sscanf(line, is_shared ? "Rss: %ld" : "Anonymous: %ld", &kib) == 1) now.resident += kib << 10;
    }
    while (fgets(line, sizeof line, status))
        if (sscanf(line, "VmPTE: %ld", &kib) == 1) now.memory += kib << 10, now.resident += kib << 10;
    fclose(maps), fclose(status);

    DIR *folder = opendir("/proc/self/fd");
    need(folder != NULL, "list the descriptors");
    for (struct dirent *entry; (entry = readdir(folder));)
        now.descriptors += entry->d_name[0] != '.' && atoi(entry->d_name) != dirfd(folder);
    closedir(folder);
    return now;
}
