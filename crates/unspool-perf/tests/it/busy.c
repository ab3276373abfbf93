// Spends its time in main > outer > inner, in two processes, after some calls into the kernel.
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static volatile unsigned long sink;

__attribute__((noinline)) void inner(void) {
    for (int i = 0; i < 1000000; i++) sink += i;
}

__attribute__((noinline)) void outer(void) {
    while (clock() < CLOCKS_PER_SEC / 25) inner();
    sink++;
}

int main(void) {
    for (int i = 0; i < 5; i++) getppid();
    pid_t child = fork();
    outer();
    if (child > 0) wait(0);
    return 0;
}
