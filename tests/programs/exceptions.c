// build: g++ -O2 -x c++ $SRC -o $OUT
// why: a throw runs libgcc's own unwinder, a destructor in a .cold part, _Unwind_Resume and a landing pad
struct Guard {
    volatile long &count;
    ~Guard() { count = count + 1; }
};

__attribute__((noinline)) long thrower(long n) {
    if (n > 0) throw n;
    return n;
}

__attribute__((noinline)) long guarded(volatile long &count) {
    Guard guard{count};
    return thrower(count) + 1;
}

int main() {
    volatile long count = 1;
    try {
        return guarded(count);
    } catch (long) {
        return count != 2;
    }
}
