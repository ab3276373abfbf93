// build: gcc -O2 -mindirect-branch=thunk -mfunction-return=thunk -fcf-protection=none $SRC -o $OUT
// build: gcc -O2 -mindirect-branch=thunk-inline -mfunction-return=thunk-inline -fcf-protection=none $SRC -o $OUT
// build: gcc -O2 -mindirect-branch=thunk -mfunction-return=thunk -fcf-protection=none -fno-asynchronous-unwind-tables $SRC -o $OUT
// build: gcc -O2 -mindirect-branch=thunk-inline -mfunction-return=thunk-inline -fcf-protection=none -fno-asynchronous-unwind-tables $SRC -o $OUT
// build: clang -O2 -mretpoline $SRC -o $OUT
// why: retpolines call in order to jump, and return in order to call; GCC's CFI for them is false
#define NOINLINE __attribute__((noinline))

static volatile long sink;

NOINLINE long leaf(long n) {
    return sink += n;
}

long (*volatile pointer)(long) = leaf;

NOINLINE long twice(long n) {
    long first = pointer(n);
    return first + pointer(first);
}

NOINLINE long tail(long n) {
    return pointer(n + 1);
}

NOINLINE long deep(long depth) {
    return depth ? sink += deep(depth - 1) : twice(1) + tail(2);
}

int main(void) {
    deep(4);
    return twice(3) + tail(4) == 0;
}
