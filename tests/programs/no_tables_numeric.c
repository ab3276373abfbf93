// build: clang -O2 -fno-asynchronous-unwind-tables -fno-unwind-tables $SRC -o $OUT -lm
// build: clang -O2 -s -fno-asynchronous-unwind-tables -fno-unwind-tables $SRC -o $OUT -lm
// why: optimized numeric code from a compiler that emits no unwind tables: automatic arrays, large and aligned frames, callbacks
#include <math.h>
#include <stdlib.h>
#define NOINLINE __attribute__((noinline))
static volatile double sink;
NOINLINE void fill(double *a, int n) { for (int i = 0; i < n; i++) a[i] = sin(i + sink); }
static int order(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }
NOINLINE double automatic(int n) { double a[n]; fill(a, n); qsort(a, n, sizeof *a, order); return a[n / 2]; }
NOINLINE double aligned(int n) { _Alignas(64) double a[64]; fill(a, n); return a[1] + automatic(n); }
NOINLINE double large(int n) { double a[3000]; fill(a, n); return a[2] + aligned(n); }
NOINLINE double pick(int k, int n) {
    switch (k) {
    case 0: return large(n) + 1;
    case 1: return aligned(n) * 2;
    case 2: return automatic(n);
    case 3: return cos(n) + large(n);
    case 4: return exp(n) - 3;
    case 5: return pick(k - 4, n) + pick(k - 5, n);
    default: abort();
    }
}
NOINLINE void solve(long rounds) { while (rounds--) sink = pick(rounds % 6, 9); }
int main(int argc, char **argv) { solve(argc > 1 ? atol(argv[1]) : 6); return 0; }
