// Crashes in a signal handler on an alternate stack, while a second thread waits.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static volatile int ready, sink;

__attribute__((noinline)) static void rest(void) {
    for (ready = 1; ready;) pause();
}

static void *worker(void *unused) {
    rest();
    sink++;
    return unused;
}

static void handler(int number) {
    sink = number;
    abort();
}

__attribute__((noinline)) static void interrupted(void) {
    raise(SIGUSR1);
    sink++;
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, 0, worker, 0);
    while (!ready) usleep(1000);
    stack_t stack = {.ss_sp = malloc(1 << 16), .ss_size = 1 << 16};
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_ONSTACK};
    sigaltstack(&stack, 0);
    sigaction(SIGUSR1, &action, 0);
    interrupted();
    return sink;
}
