// build: gcc -O2 -fno-asynchronous-unwind-tables $SRC -o $OUT
// build: clang -O2 -mspeculative-load-hardening -fno-asynchronous-unwind-tables -fno-unwind-tables $SRC -o $OUT
// why: with no CFI, only its function shows the frame of a cold part that never returns; hardened code ORs a mask into sp
#include <stdlib.h>

#define NOINLINE __attribute__((noinline))

volatile long sink;

NOINLINE __attribute__((cold)) void warn(long n) {
    sink += n;
}

NOINLINE long sum(long a, long b, long c, long d, long e, long f, long g, long h) {
    return a + b + c + d + e + f + g + h;
}

NOINLINE long descend(long n) {
    if (n == 0) {
        warn(1);
        warn(2);
        exit(0);
    }
    long total = sum(n, 1, 2, 3, 4, 5, sink, sink);
    return descend(n - 1) * total + sink;
}

int main(int argc, char **argv) {
    return descend(argc + 2) == 0;
}
