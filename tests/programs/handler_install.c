// build: g++ -O2 -x c++ $SRC -o $OUT
// build: g++ -O2 -fno-omit-frame-pointer -x c++ $SRC -o $OUT
// build: clang++ -O2 -fno-asynchronous-unwind-tables -x c++ $SRC -o $OUT
// partial: 2
// why: libgcc overwrites its saved registers with a handler's, here with a landing pad that directly follows the throw
volatile long count;

struct Guard {
    ~Guard() {
        count = count + 1;
    }
};

__attribute__((noinline)) void thrower(long n) {
    Guard guard;
    if (n > 0) throw n;
}

void (*volatile pointer)(long) = thrower;

__attribute__((noinline)) void middle(long n) {
    pointer(n);
    count = count + 1;
}

int main(int argc, char **) {
    try {
        middle(argc);
    } catch (long) {
    }
    return count != 1;
}
