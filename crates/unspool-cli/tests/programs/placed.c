// Stacks in unusual places, or with unusual things done to them. The argument names one, and each ends in `spin`.
#define _GNU_SOURCE
#include <linux/bpf.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include "pace.h"

#define FUNCTION __attribute__((noipa))
#ifndef TLS_SIZE
#define TLS_SIZE 1
#endif
#define PAGE 4096
#define MEGABYTE (1 << 20)
// MADV_GUARD_INSTALL, of Linux 6.13.
#define GUARD_INSTALL 102

extern char __executable_start[];
static char **arguments;
// On x86-64 it lies between a thread's stack and its control block.
static __thread volatile char table[TLS_SIZE];

FUNCTION void spin(void) {
    for (volatile long turn = 0; turn < 300000; turn++) {
    }
}

// Calls a function over and over, and waits for the recorder after each 10 ms.
static inline __attribute__((always_inline)) void repeat(void (*function)(void)) {
    for (clock_t end = clock() + CLOCKS_PER_SEC / 7; clock() < end;) {
        off_t size = recorded();
        for (clock_t pause = clock() + CLOCKS_PER_SEC / 100; clock() < pause;)
            function();
        await_recorder(size);
    }
}

FUNCTION void work(void) {
    repeat(spin);
}

FUNCTION void recurse(int depth) {
    volatile char array[1000];
    array[0] = 1;
    if (depth > 1)
        recurse(depth - 1);
    else
        work();
    array[1] = array[0];
}

FUNCTION void buffered(void) {
    volatile char array[4 * MEGABYTE];
    for (size_t at = 0; at < sizeof array; at += PAGE)
        array[at] = 1;
    work();
    array[1] = array[0];
}

FUNCTION void wide(void) {
    volatile char array[4 * MEGABYTE];
    array[0] = 1;
    spin();
    array[1] = array[0];
}

FUNCTION void twice(void) {
    wide();
    wide();
    asm("");
}

FUNCTION void recursive(void) {
    recurse(100);
    asm("");
}

// Both callees have the same return address in the same place, so what is learnt of the first misleads on the second.
FUNCTION void dispatch(void) {
    static void (*volatile const callees[])(void) = {buffered, recursive};
    for (volatile int turn = 0; turn < 2; turn++)
        callees[turn]();
}

FUNCTION void *beside_table(void *unused) {
    table[0] = 1;
    recursive();
    return unused;
}

// Locking a local variable cuts the stack's mapping in three.
FUNCTION void *split(void *unused) {
    volatile char array[3 * PAGE];
    if (mlock((char *)array + PAGE, 1)) exit(1);
    work();
    array[0] = 1;
    return unused;
}

FUNCTION void handler(int signal) {
    work();
    _exit(signal != SIGSEGV);
}

FUNCTION void *overflow(void *unused) {
    sigaltstack(&(stack_t){.ss_sp = malloc(64 * PAGE), .ss_size = 64 * PAGE}, NULL);
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_ONSTACK}, NULL);
    recurse(1000);
    return unused;
}

static void start_thread(void *(*function)(void *)) {
    char *stack = mmap(NULL, 65 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (madvise(stack, PAGE, GUARD_INSTALL) && mprotect(stack, PAGE, PROT_NONE)) exit(1);
    pthread_t id;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, stack + PAGE, 64 * PAGE);
    pthread_create(&id, &attributes, function, NULL);
    pthread_join(id, NULL);
}

// Puts a uprobe on a function, for this thread alone. The second argument is the number of the kernel's uprobe PMU.
static void probe(void (*function)(void), int on_return) {
    struct perf_event_attr event = {
        .size = sizeof event,
        .type = atoi(arguments[2]),
        .config = on_return,
        .uprobe_path = (size_t)arguments[0],
        .probe_offset = (char *)function - __executable_start,
    };
    if (syscall(SYS_perf_event_open, &event, 0, -1, -1, 0) < 0) exit(1);
}

FUNCTION void nothing(void) {
}

// It starts with a push of one byte, which leaves the pc where the breakpoint does.
FUNCTION __attribute__((optimize("no-omit-frame-pointer"))) void probed(void) {
    nothing();
    asm("");
}

FUNCTION void call_probed(void) {
    for (int turn = 0; turn < 100; turn++)
        probed();
}

FUNCTION void look_up(void) {
    static char value[MEGABYTE];
    static union bpf_attr map = {
        .map_type = BPF_MAP_TYPE_ARRAY, .key_size = 4, .value_size = MEGABYTE, .max_entries = 1};
    static union bpf_attr element;
    static int key;
    if (!element.map_fd) element.map_fd = syscall(SYS_bpf, BPF_MAP_CREATE, &map, sizeof map);
    element.key = (size_t)&key;
    element.value = (size_t)value;
    if (syscall(SYS_bpf, BPF_MAP_LOOKUP_ELEM, &element, sizeof element)) exit(1);
}

FUNCTION void doze(void) {
    usleep(1);
}

// Freeing many small pages keeps `execve` busy after it has swapped in the new program's memory.
FUNCTION void replace(void) {
    char *pages = mmap(NULL, 200 * MEGABYTE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(pages, 200 * MEGABYTE, MADV_NOHUGEPAGE);
    memset(pages, 1, 200 * MEGABYTE);
    execl(arguments[0], arguments[0], "none", NULL);
}

int main(int count, char **given) {
    const char *name = (arguments = given)[1];
    if (!strcmp(name, "buffer")) repeat(twice);
    if (!strcmp(name, "tls")) {
        pthread_t id;
        pthread_create(&id, NULL, beside_table, NULL);
        pthread_join(id, NULL);
    }
    if (!strcmp(name, "dense")) {
        recurse(2000);
        work();
    }
    if (!strcmp(name, "dispatch")) dispatch();
    if (!strcmp(name, "split")) start_thread(split);
    if (!strcmp(name, "overflow")) start_thread(overflow);
    if (!strcmp(name, "exec")) replace();
    if (!strcmp(name, "doze")) repeat(doze);
    if (!strcmp(name, "map")) repeat(look_up);
    if (!strcmp(name, "return_probe")) {
        probe(recursive, 1);
        probe(work, 1);
        recursive();
    }
    if (!strcmp(name, "probe_hits")) {
        probe(probed, 0);
        probe(nothing, 1);
        repeat(call_probed);
    }
    return count < 2;
}
