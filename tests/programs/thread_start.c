// build: gcc -O2 -pthread $SRC -o $OUT
// why: a thread's stack ends in clone, whose child shares its first instructions with the parent
#include <pthread.h>
#include <unistd.h>

__attribute__((noinline)) long leaf(long n) {
    volatile long acc = 0;
    for (long i = 0; i < n; i++) acc += i;
    return acc;
}

static void *body(void *argument) { _exit(leaf(2) & 0); }

int main(void) {
    pthread_t thread;
    return pthread_create(&thread, 0, body, 0) || pthread_join(thread, 0);
}
