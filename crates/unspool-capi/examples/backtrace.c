// Prints its own stack, from a signal handler.
//
//     cc -rdynamic backtrace.c $(pkg-config --cflags --libs unspool)
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <unspool.h>

enum { DEPTH = 64 };

static unspool_space *space;
static unspool_unwinder *unwinder;
static void *stack_low;
static size_t stack_size;
static uint64_t addresses[DEPTH];
static uint8_t methods[DEPTH];
static unspool_trace trace = {.size = sizeof trace, .capacity = DEPTH, .lookup_addresses = addresses, .methods = methods};

static void check(unspool_status status) {
    if (status != UNSPOOL_OK) {
        fprintf(stderr, "%s\n", unspool_last_error());
        exit(1);
    }
}

static void on_signal(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    unspool_registers registers;
    uint64_t sp;
    if (unspool_registers_of_context(&registers, context, &sp) != UNSPOOL_OK) return;
    // Read nothing outside this thread's stack.
    uint64_t above_low = sp - (uintptr_t)stack_low;
    size_t size = above_low < stack_size ? stack_size - above_low : 0;
    unspool_unwind(unwinder, space, &registers, sp, (void *)(uintptr_t)sp, size, &trace);
}

__attribute__((noinline)) int inner(void) { return raise(SIGUSR1) + 1; }
__attribute__((noinline)) int outer(void) { return inner() + 1; }

int main(void) {
    pthread_attr_t attributes;
    pthread_getattr_np(pthread_self(), &attributes);
    pthread_attr_getstack(&attributes, &stack_low, &stack_size);
    pthread_attr_destroy(&attributes);

    check(unspool_space_of_process(getpid(), NULL, &space));
    check(unspool_unwinder_new(NULL, &unwinder));
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO};
    sigaction(SIGUSR1, &action, NULL);
    outer();

    for (size_t i = 0; i < trace.count; i++) {
        Dl_info found = {0};
        dladdr((void *)(uintptr_t)addresses[i], &found);
        printf("%16llx %s (%s)\n", (unsigned long long)addresses[i], found.dli_sname ? found.dli_sname : "?",
               unspool_method_name(methods[i]));
    }
    printf("end: %s\n", unspool_end_name(trace.end));

    unspool_unwinder_free(unwinder);
    unspool_space_free(space);
    return trace.end != UNSPOOL_END_ROOT;
}
