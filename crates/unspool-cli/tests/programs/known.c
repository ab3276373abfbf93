// Call chains that are known from the source. The argument names one, and each ends in `spin`.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include "pace.h"

#define FUNCTION __attribute__((noipa))
#define MEGABYTE (1 << 20)

static double seconds = 0.12;

static double cpu_time(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

FUNCTION void spin(long turns) {
    for (volatile long turn = 0; turn < turns; turn++) {}
}

FUNCTION void work(void) {
    for (double end = cpu_time() + seconds; cpu_time() < end;) {
        off_t size = recorded();
        for (double pause = cpu_time() + 0.01; cpu_time() < pause && cpu_time() < end;) spin(300000);
        await_recorder(size);
    }
}

FUNCTION void untouched(void) {
    volatile char array[MEGABYTE];
    array[0] = 1;
    work();
    array[1] = array[0];
}

FUNCTION void touched(void) {
    volatile char array[MEGABYTE];
    for (int at = 0; at < MEGABYTE; at += 512) array[at] = 1;
    untouched();
    array[1] = array[0];
}

// Nearly as much as is copied at every sample.
FUNCTION void wide(void) {
    volatile char array[50000];
    for (size_t at = 0; at < sizeof array; at += 512) array[at] = 1;
    work();
    array[1] = array[0];
}

FUNCTION void *thread(void *unused) {
    touched();
    return unused;
}

FUNCTION void recurse(int depth) {
    volatile char array[64];
    array[0] = 1;
    if (depth > 1) recurse(depth - 1);
    else work();
    array[1] = array[0];
}

// More than the 8 MiB that are copied.
FUNCTION void *oversized(void *unused) {
    volatile char array[9 * MEGABYTE];
    array[0] = 1;
    work();
    array[1] = array[0];
    return unused;
}

// The page with this function's return address goes, as if it were swapped out. It reads as zeros then.
FUNCTION void paged_out(void) {
    volatile char array[3 * 4096];
    uintptr_t slot = (uintptr_t)__builtin_dwarf_cfa() - sizeof(void *);
    madvise((void *)(slot & -4096), 4096, MADV_DONTNEED);
    work();
    array[0] = 1;
    _exit(array[0] - 1);
}

FUNCTION void padded(void) {
    volatile char array[3 * 4096];
    array[0] = 1;
    paged_out();
    array[1] = array[0];
}

FUNCTION void fiber(void) {
    touched();
    exit(0);
}

FUNCTION void nap(void) {
    for (int turn = 0; turn < 3; turn++) usleep(50000);
}

int main(int count, char **arguments) {
    const char *name = arguments[1];
    pthread_t id;
    pthread_attr_t large;
    pthread_attr_init(&large);
    pthread_attr_setstacksize(&large, 16 * MEGABYTE);
    if (count > 2) seconds = atof(arguments[2]);

    if (!strcmp(name, "plain")) work();
    if (!strcmp(name, "large")) touched();
    if (!strcmp(name, "wide")) wide();
    if (!strcmp(name, "deep")) recurse(5000);
    if (!strcmp(name, "deeper")) recurse(9000);
    if (!strcmp(name, "paged_out")) padded();
    if (!strcmp(name, "nap")) nap();
    if (!strcmp(name, "thread") || !strcmp(name, "oversized")) {
        pthread_create(&id, &large, *name == 't' ? thread : oversized, NULL);
        pthread_join(id, NULL);
    }
    if (!strcmp(name, "fork")) {
        if (fork() == 0) touched();
        wait(NULL);
    }
    if (!strcmp(name, "fiber")) {
        static ucontext_t context;
        getcontext(&context);
        context.uc_stack = (stack_t){.ss_sp = malloc(64 * MEGABYTE), .ss_size = 3 * MEGABYTE};
        makecontext(&context, fiber, 0);
        setcontext(&context);
    }
    return 0;
}
