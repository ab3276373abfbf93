// Call chains whose true frames are known, for the tests of a process's own backtraces. They pass through this
// program, through builds of unspool-live's `plugin.c`, and through generated code.
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <unspool.h>

#define KEEP __attribute__((noipa))

enum { DEPTH = 128, PAGE = 4096 };

// Each caller's sp and address, from the outermost.
struct truth {
    uintptr_t count;
    struct {
        uintptr_t sp, address;
    } frames[64];
};
typedef void leaf_fn(void);
typedef void enter_fn(volatile struct truth *, int depth, leaf_fn *);

static __thread volatile struct truth truth;

// Calls `leaf` under `depth + 1` frames.
KEEP static void descend(volatile struct truth *noted, int depth, leaf_fn *leaf) {
    noted->frames[noted->count].sp = (uintptr_t)__builtin_dwarf_cfa();
    noted->frames[noted->count].address = (uintptr_t)__builtin_return_address(0);
    noted->count++;
    if (depth > 0)
        descend(noted, depth - 1, leaf);
    else
        leaf();
    noted->count--;
}

// Whether every noted frame is among these addresses, in order, with at most one between any two: a frame in
// generated code notes nothing.
static inline int has_noted_frames(const uint64_t *addresses, size_t count) {
    size_t left = truth.count, between = 0;
    for (size_t i = 0; i < count && left; i++) {
        if (addresses[i] == truth.frames[left - 1].address)
            left--, between = 0;
        else if (left < truth.count && ++between > 1)
            return 0;
    }
    return left == 0;
}

static inline int fails(const unspool_trace *trace) {
    for (size_t i = 0; i < trace->count; i++) {
        Dl_info info = {0};
        dladdr((void *)trace->addresses[i], &info);
        fprintf(stderr, "%s+%#lx\n", info.dli_fname ?: "", trace->addresses[i] - (uintptr_t)info.dli_fbase);
    }
    fprintf(stderr, "%s at %#lx\n", unspool_end_name(trace->end), trace->end_address);
    return 0;
}

static inline int is_whole(const unspool_trace *trace) {
    return (trace->end == UNSPOOL_END_ROOT && has_noted_frames(trace->addresses, trace->count)) || fails(trace);
}

KEEP static int backtrace_is_whole(void) {
    uint64_t addresses[DEPTH];
    return has_noted_frames(addresses, unspool_backtrace((void **)addresses, DEPTH));
}

KEEP static int trace_is_whole(void) {
    uint64_t addresses[DEPTH];
    unspool_trace trace = {.size = sizeof trace, .capacity = DEPTH, .addresses = addresses};
    return unspool_trace_here(&trace) == UNSPOOL_OK && is_whole(&trace);
}

static inline void check_both(void) {
    assert(backtrace_is_whole() && trace_is_whole());
}

static inline enter_fn *entry_of(void *library) {
    assert(library);
    return (enter_fn *)dlsym(library, "plugin_enter");
}

static inline void *map(size_t size) {
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert(pages != MAP_FAILED);
    return pages;
}

// Writes a function that keeps no frame pointer, takes 16 * `units` more bytes of stack, and calls `descend` with
// its own arguments. It has `padding` bytes of no-ops on each side of the call. Gives its size.
static inline size_t generate(void *place, int units, size_t padding) {
#ifdef __x86_64__
    // sub rsp, n; movabs rax, descend; call rax; add rsp, n; ret
    uint8_t before[] = {0x48, 0x83, 0xec, 8 + 16 * units}, after[] = {0x48, 0x83, 0xc4, 8 + 16 * units, 0xc3};
    uint8_t call[12] = {0x48, 0xb8, [10] = 0xff, 0xd0}, nop = 0x90;
    memcpy(call + 2, &(enter_fn *){descend}, 8);
#else
    // str x30, [sp, -n]!; movz and movk x9, descend; blr x9; ldr x30, [sp], n; ret
    uint32_t size = 16 + 16 * units, nop = 0xd503201f, call[4] = {[3] = 0xd63f0120};
    uint32_t before[] = {0xf8000ffe | (-size & 0x1ff) << 12}, after[] = {0xf84007fe | size << 12, 0xd65f03c0};
    for (int i = 0; i < 3; i++)
        call[i] = (i ? 0xf2800009 : 0xd2800009) | i << 21 | ((uintptr_t)descend >> 16 * i & 0xffff) << 5;
#endif
    char *at = mempcpy(place, before, sizeof before);
    for (size_t i = 0; i < padding / sizeof nop; i++)
        at = mempcpy(at, &nop, sizeof nop);
    at = mempcpy(at, call, sizeof call);
    for (size_t i = 0; i < padding / sizeof nop; i++)
        at = mempcpy(at, &nop, sizeof nop);
    at = mempcpy(at, after, sizeof after);
    __builtin___clear_cache(place, at);
    return at - (char *)place;
}

static inline void handle(int number, void (*handler)(int, siginfo_t *, void *), int flags) {
    assert(!sigaction(number, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO | SA_RESTART | flags},
                      NULL));
}

static inline void expect_success(pid_t child, const char *what) {
    int status = -1;
    if (waitpid(child, &status, 0) == child && status == 0) return;
    fprintf(stderr, "%s: status %#x\n", what, status);
    _exit(1);
}

// Runs a test in a process of its own.
#define CASE(body)                                                                                                     \
    do {                                                                                                               \
        pid_t child = fork();                                                                                          \
        if (!child) body(), _exit(0);                                                                                  \
        expect_success(child, #body);                                                                                  \
    } while (0)

static inline void run_thread(void *(*body)(void *), void *stack, size_t size) {
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    assert(!stack || !pthread_attr_setstack(&attributes, stack, size));
    assert(!pthread_create(&thread, &attributes, body, NULL) && !pthread_join(thread, NULL));
}

#ifdef __GLIBC__
// Runs `body` on a stack that is mapped for it, and freed afterwards.
static inline void on_fiber(leaf_fn *body) {
    enum { SIZE = 128 << 10 };
    ucontext_t here, fiber;
    getcontext(&fiber);
    fiber.uc_stack = (stack_t){.ss_sp = map(SIZE), .ss_size = SIZE};
    fiber.uc_link = &here;
    makecontext(&fiber, body, 0);
    swapcontext(&here, &fiber);
    munmap(fiber.uc_stack.ss_sp, SIZE);
}
#else
// musl has no `makecontext`.
static inline void on_fiber(leaf_fn *body) {
    body();
}
#endif
