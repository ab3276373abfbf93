// build: cc -O2 $SRC -o $OUT
// build: clang -O2 $SRC -o $OUT
// build: cc -O2 -s $SRC -o $OUT
// why: inline assembly moves rsp inside a compiled function, whose CFI does not know; the stack holds old return addresses
#include <stdlib.h>
#define NOINLINE __attribute__((noinline))
static volatile long sink;
NOINLINE long leaf(long n) { return sink + n; }
NOINLINE long litter(long depth) { return depth ? sink += litter(depth - 1) : 0; }
NOINLINE long flags(long n) {
    long f;
    __asm__ volatile("lea -128(%%rsp),%%rsp\n pushfq\n pop %0\n lea 128(%%rsp),%%rsp" : "=r"(f));
    return f + n;
}
NOINLINE long saves(long n) {
    __asm__ volatile("sub $128,%%rsp\n push %%rbx\n push %%rbp\n mov $20,%%ebp\n 1: dec %%ebp\n jnz 1b\n"
                     "pop %%rbp\n pop %%rbx\n add $128,%%rsp" ::: "cc");
    return n + 1;
}
NOINLINE long calls(long n) {
    long r = leaf(n);
    __asm__ volatile("push %%rdi\n push %%rdi\n call leaf\n pop %%rdi\n pop %%rdi" : "+D"(r)::"rax", "rcx", "rdx", "rsi", "memory");
    return r + n;
}
NOINLINE long outer(long n) {
    litter(30); sink = flags(n);
    litter(30); sink = saves(n);
    litter(30); sink = calls(n);
    return sink;
}
int main(int argc, char **argv) {
    for (long i = argc > 1 ? atol(argv[1]) : 2; i > 0; i--) outer(i);
    return 0;
}
