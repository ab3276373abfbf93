// Prints its own stack with names, first from a call and then from a signal handler.
//
//     cc -g backtrace.c $(pkg-config --cflags --libs unspool)
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>

#include <unspool.h>

enum { DEPTH = 64 };

static unspool_symbolizer *symbolizer;
static uint64_t addresses[DEPTH];
static uint8_t methods[DEPTH];
static unspool_trace trace = {.size = sizeof trace, .capacity = DEPTH, .lookup_addresses = addresses, .methods = methods};

static const char *name_of(uint64_t address) {
    const unspool_names *names;
    if (unspool_symbolize_own(symbolizer, address, &names) != UNSPOOL_OK) return "?";
    const char *name = names->functions[names->count - 1].name;
    return name ? name : "?";
}

static void on_signal(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    unspool_trace_interrupted(context, &trace);
}

__attribute__((noinline)) int inner(void) {
    void *callers[DEPTH];
    int count = unspool_backtrace(callers, DEPTH);
    for (int i = 0; i < count; i++) printf("%p %s\n", callers[i], name_of((uintptr_t)callers[i] - 1));
    return raise(SIGUSR1) + 1;
}

__attribute__((noinline)) int outer(void) { return inner() + 1; }

int main(void) {
    if (unspool_symbolizer_new(NULL, &symbolizer) != UNSPOOL_OK) return 1;
    unspool_prepare();
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO};
    sigaction(SIGUSR1, &action, NULL);
    outer();

    for (size_t i = 0; i < trace.count; i++)
        printf("%16llx %s (%s)\n", (unsigned long long)addresses[i], name_of(addresses[i]), unspool_method_name(methods[i]));
    printf("end: %s\n", unspool_end_name(trace.end));
    unspool_symbolizer_free(symbolizer);
    return trace.end != UNSPOOL_END_ROOT;
}
