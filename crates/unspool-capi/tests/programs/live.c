// The stacks of running processes, under a `malloc` that counts its calls and has no guard against recursion.
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <unspool.h>

#define OK(call) assert((call) == UNSPOOL_OK)
#define KEEP __attribute__((noinline))

enum { DEPTH = 64 };

static uint64_t addresses[DEPTH];
static unspool_trace trace = {.size = sizeof trace, .capacity = DEPTH, .lookup_addresses = addresses};
static unspool_symbolizer *symbolizer;
static volatile int calls, hooked, hook_depth;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t), *__libc_memalign(size_t, size_t);
void __libc_free(void *);

static void hook(void) {
    void *callers[DEPTH];
    calls++;
    if (hooked) hook_depth = unspool_backtrace(callers, DEPTH);
}
void *malloc(size_t size) { return hook(), __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return hook(), __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return hook(), __libc_realloc(old, size); }
int posix_memalign(void **out, size_t align, size_t size) { return hook(), !(*out = __libc_memalign(align, size)); }
void free(void *old) { hook(), __libc_free(old); }

static void a_hook_can_trace_from_the_first_call_and_inside_the_loader(void) {
    int before = calls;
    hooked = 1;
    void *volatile block = malloc(1);
    assert(calls == before + 1 && hook_depth >= 4);
    assert(dlclose(dlopen("libresolv.so.2", RTLD_NOW)) == 0);
    free(block);
    hooked = 0;
}

KEEP static void the_backtrace_is_glibcs(void) {
    void *ours[DEPTH], *theirs[DEPTH];
    int count = unspool_backtrace(ours, DEPTH);
    assert(count == backtrace(theirs, DEPTH) && !memcmp(ours + 1, theirs + 1, (count - 1) * sizeof *ours));
    OK(unspool_trace_here(&trace));
    assert(trace.count == (size_t)count && trace.end == UNSPOOL_END_ROOT && addresses[1] + 1 == (uintptr_t)theirs[1]);
    ours[2] = NULL;
    assert(unspool_backtrace(ours, 2) == 2 && !ours[2] && unspool_backtrace(ours, 0) == 0 && unspool_backtrace(ours, -1) == 0);
}

static void *failures_that_may_be_in_a_handler_allocate_nothing(void *unused) {
    unspool_registers registers = {{0}};
    unspool_trace unsized = {0};
    uint64_t sp;
    int before = calls;
    assert(unspool_registers_init(&registers, 99, 0, 0, NULL, 0, 0) == UNSPOOL_ERROR_UNSUPPORTED);
    assert(unspool_registers_of_context(&registers, NULL, &sp) == UNSPOOL_ERROR_ARGUMENT);
    assert(unspool_unwind(NULL, NULL, &registers, 0, NULL, 0, &unsized) == UNSPOOL_ERROR_ARGUMENT);
    assert(unspool_trace_interrupted(NULL, &trace) == UNSPOOL_ERROR_ARGUMENT);
    assert(unspool_unwind(NULL, NULL, &registers, 0, NULL, 0, &trace) == UNSPOOL_ERROR_ARGUMENT);
    assert(!strcmp(unspool_last_error(), "`unwinder` is NULL") && calls == before);
    assert(unspool_space_unmap(NULL, 0, 0) == UNSPOOL_ERROR_ARGUMENT && !strcmp(unspool_last_error(), "`space` is NULL"));
    return unused;
}

static void idle(int number, siginfo_t *info, void *context) { (void)number, (void)info, (void)context; }
static void tracing(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    OK(unspool_trace_interrupted(context, &trace));
}

static size_t stack_used_by(void (*handler)(int, siginfo_t *, void *)) {
    static char stack[1 << 16];
    memset(stack, 1, sizeof stack);
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO | SA_ONSTACK}, NULL);
    raise(SIGUSR1);
    return sizeof stack - strspn(stack, "\1");
}

static void a_handler_needs_2_kib_and_no_malloc(void) {
    int before = calls;
    trace.end = 0;
    assert(stack_used_by(tracing) - stack_used_by(idle) <= 2048 && trace.end == UNSPOOL_END_ROOT && calls == before);
}

static inline __attribute__((always_inline)) void inlined(void) { OK(unspool_trace_here(&trace)); }
enum { LINE_IN_INLINED = __LINE__ - 1 };

KEEP void names_have_inlined_calls_and_cost_no_malloc_again(void) {
    static char maps[1 << 16];
    inlined();
    unspool_space *spaces[2];
    OK(unspool_space_of_process(getpid(), NULL, &spaces[0]));
    FILE *file = fopen("/proc/self/maps", "r");
    OK(unspool_space_of_maps(maps, fread(maps, 1, sizeof maps, file), NULL, &spaces[1]));
    const unspool_names *names;
    for (int i = 0; i < 2; i++) {
        OK(unspool_symbolize(symbolizer, spaces[i], addresses[0], &names));
        int before = calls;
        OK(unspool_symbolize(symbolizer, spaces[i], addresses[0], &names));
        assert(calls == before && names->count == 2 && !strcmp(names->functions[1].name, __func__));
        assert(!strcmp(names->functions[0].name, "inlined") && names->functions[0].line == LINE_IN_INLINED);
        assert(strstr(names->functions[0].file, "live.c"));
    }

    // A module that was mapped by hand has its names too.
    unspool_module *module;
    uint64_t offset = names->file_offset;
    OK(unspool_module_open(names->path, NULL, &module));
    OK(unspool_space_map(spaces[0], 0x1000, 0x2000, offset, module));
    unspool_module_free(module);
    OK(unspool_symbolize(symbolizer, spaces[0], 0x1000, &names));
    assert(names->count == 2 && !strcmp(names->functions[1].name, __func__));
    OK(unspool_symbolize(symbolizer, spaces[0], 0x2000, &names));
    assert(!strcmp(names->path, "[unknown]") && !names->functions->name);
}

static void on_thread(const unspool_thread *thread, void *found) {
    const unspool_names *names;
    assert(thread->trace->end == UNSPOOL_END_ROOT);
    for (size_t i = 0; i < thread->trace->count; i++) {
        OK(unspool_symbolize(symbolizer, thread->space, addresses[i], &names));
        const char *name = names->functions[names->count - 1].name;
        *(int *)found += name && !strcmp(name, "another_process_has_its_stack");
    }
}

KEEP void another_process_has_its_stack(void) {
    int found = 0, ends[2];
    assert(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) close(ends[1]), _exit(read(ends[0], &found, 1));
    OK(unspool_process_stacks(child, NULL, &trace, on_thread, &found));
    close(ends[1]);
    assert(found == 1 && waitpid(child, &found, 0) == child && found == 0);
    assert(unspool_process_stacks(child, NULL, &trace, on_thread, NULL) == UNSPOOL_ERROR_IO);
    assert(strstr(unspool_last_error(), "no such process"));
}

int main(void) {
    a_hook_can_trace_from_the_first_call_and_inside_the_loader();
    the_backtrace_is_glibcs();
    pthread_t thread;
    pthread_create(&thread, NULL, failures_that_may_be_in_a_handler_allocate_nothing, NULL);
    pthread_join(thread, NULL);
    a_handler_needs_2_kib_and_no_malloc();
    OK(unspool_symbolizer_new(NULL, &symbolizer));
    names_have_inlined_calls_and_cost_no_malloc_again();
    another_process_has_its_stack();
    puts("done");
}
