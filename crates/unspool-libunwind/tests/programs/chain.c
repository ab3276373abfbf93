// chain ROUNDS: main > outer > bare > inner, which spins and makes a system call. Then the program deletes itself, and
// does that again.
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int bare(int (*call)(void));
static long rounds;

__attribute__((noipa)) static int inner(void) {
    for (long round = 0; round < rounds; round++)
        __asm__ volatile("");
    return getppid() + 1;
}

__attribute__((noipa)) static int outer(void) {
    return bare(inner) + 1;
}

int main(int count, char **words) {
    rounds = atol(words[count - 1]);
    outer();
    // strace reads the mappings again only after a call that changes them.
    return !rounds && (unlink(words[0]) || !mmap(NULL, 1, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) || !outer());
}
