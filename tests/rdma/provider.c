/* A library that does what ACT says as soon as it is loaded: a broken provider, or, doing nothing, a
 * libibverbs that is too old to have what rucx needs. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

__attribute__((constructor)) static void load(void) { ACT; }
