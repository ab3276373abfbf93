// build: gcc -O2 -s -fno-asynchronous-unwind-tables $SRC -o $OUT
// build: gcc -Os -s -fcf-protection -fno-asynchronous-unwind-tables $SRC -o $OUT
// build: gcc -O2 -s -fno-pie -no-pie -mindirect-branch=thunk-inline -fcf-protection=none -fno-asynchronous-unwind-tables $SRC -o $OUT
// build: clang -O0 -s -fomit-frame-pointer -fno-asynchronous-unwind-tables -fno-unwind-tables $SRC -o $OUT
// why: code that only a computed jump leads to, with no CFI: a handler that pushes arguments looks like a function
#define NOINLINE __attribute__((noinline))

volatile long sink;

NOINLINE void use(char *text) {
    sink += *(volatile char *)text;
}

NOINLINE long sum(long a, long b, long c, long d, long e, long f, long g, long h, long i) {
    return a + b + c + d + e + f + g + h + i;
}

NOINLINE long interpret(const unsigned char *next) {
    long total = 0, step = sink;
    char text[24];
    static void *const handlers[] = {&&add, &&call, &&show, &&end};
    goto *handlers[*next++];
add:
    total += step;
    goto *handlers[*next++];
call:
    total = sum(total, 1, 2, 3, 4, 5, 6, step, 8);
    goto *handlers[*next++];
show:
    text[0] = total;
    use(text);
    goto *handlers[*next++];
end:
    return total;
}

long (*volatile entry)(const unsigned char *) = interpret;

int main(void) {
    static const unsigned char program[] = {0, 1, 2, 1, 0, 3};
    sink = entry(program);
    return 0;
}
