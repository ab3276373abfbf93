// A plain chain of calls, for the programs that differ only in how they are built.
#include <stdlib.h>

__attribute__((noinline)) long leaf(long n) {
    volatile long acc = 0;
    for (long i = 0; i < n; i++) acc += i;
    return acc;
}

__attribute__((noinline)) long mid(long n) {
    volatile long pad[9] = {n};
    return leaf(pad[0]) + pad[1];
}

int main(int argc, char **argv) {
    volatile long r = mid(argc > 1 ? atol(argv[1]) : 100);
    return r & 0;
}
