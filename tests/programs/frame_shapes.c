// build: gcc -O2 $SRC -o $OUT
// build: clang -O2 $SRC -o $OUT
// build: gcc -O2 -DALONE -nostdlib -static -ffreestanding -fno-stack-protector $SRC -o $OUT
// why: one function for each shape of frame and of control flow that compilers make; variant 3 holds no code but this file's
// no-native: variant 3 has start-up code for aarch64, ARM and RISC-V only
#include <stdarg.h>

#define FN __attribute__((noinline))
static volatile long sink;
static volatile double real = 1.5;

FN long leaf(long n) { return n * 3 + sink; }

FN long spills(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j) {
    return leaf(a) + leaf(b) * c + leaf(d) * e + leaf(f) * g + h * i + j + a * b * d * f;
}

FN long variadic(int count, ...) {
    va_list list;
    long sum = 0;
    va_start(list, count);
    while (count--) sum += leaf(va_arg(list, long));
    va_end(list);
    return sum;
}

FN double floats(double a, double b) {
    double product = a * b, sum = a + b;
    sink = leaf(1);
    return product * real + sum * (int)leaf(2) + a;
}

FN long touch(volatile char *bytes) { return *bytes = 1; }

FN long large(long n) {
    volatile char bytes[9000];
    return touch(bytes + n) + touch(bytes + 8999);
}

FN long variable(long n) {
    volatile char first[n + 1];
    long sum = touch(first);
    for (long i = 0; i < 2; i++) {
        volatile char again[n + i * 40 + 1];
        sum += touch(again);
    }
    return sum + touch(__builtin_alloca(n + 8));
}

FN long aligned(long n) {
    _Alignas(128) volatile char bytes[128];
    return touch(bytes) + n;
}

FN long shrink_wrapped(long n) {
    if (n < 2) return n;
    if (n == 7) return sink;
    return shrink_wrapped(n - 1) * shrink_wrapped(n - 2) + leaf(n);
}

FN long tail(long n) { return n & 1 ? leaf(n) : shrink_wrapped(leaf(n) & 3); }

static long (*volatile pointer)(long) = leaf;
FN long indirect_tail(long n) { return pointer(pointer(n) + 1); }

FN long table(long n, long x) {
    switch (n) {
    case 0: return leaf(x) + 1;
    case 1: x *= 7; /* falls through */
    case 2: return leaf(x) * x;
    case 3: return x;
    case 4: return tail(x);
    case 5: x = leaf(x) - 9; break;
    case 6: x = aligned(x) ^ n; break;
    case 8: sink = x; break;
    }
    return x + leaf(n);
}

FN long leaf_table(long n, long x) {
    switch (n) {
    case 0: sink = x; break;
    case 1: x *= sink; break;
    case 2: x ^= sink; break;
    case 3: x -= sink; break;
    case 4: x <<= sink & 3; break;
    case 5: return 5;
    }
    return x;
}

FN long interpreter(const char *code) {
    static const void *const labels[] = {&&add, &&call, &&end};
    long value = 0;
    goto *labels[(int)*code++];
add: value += 3; goto *labels[(int)*code++];
call: value = leaf(value); goto *labels[(int)*code++];
end: return value;
}

struct wide { long words[6]; };
FN long by_value(int n, struct wide wide) { return touch((volatile char *)&wide.words[n]) + wide.words[0]; }

#ifdef __ARM_FEATURE_SVE
#include <arm_sve.h>
FN svint64_t vector(svint64_t a) {
    volatile svint64_t kept = a;
    sink = leaf(1);
    return svadd_x(svptrue_b64(), a, kept);
}
FN long vectors(long n) { return svaddv(svptrue_b64(), vector(vector(svdup_s64(n)))); }
#else
#define vectors leaf
#endif

__attribute__((noinline, cold)) void rare(void) { sink = leaf(9); }
__attribute__((noinline, noreturn)) static void leave(void);

FN long cold_part(long n) {
    long kept = leaf(n);
    if (__builtin_expect(n == 2, 0)) { rare(); kept += leaf(kept); }
    if (__builtin_expect(n == 99, 0)) leave();
    return kept + leaf(kept);
}

FN void everything(long n) {
    struct wide wide;
    wide.words[0] = n;
    sink = spills(n, 2, 3, 4, 5, 6, 7, 8, 9, n) + variadic(3, n, n, n) + (int)floats(real, real);
    sink = large(n) + variable(n) + aligned(n) + shrink_wrapped(n + 2) + tail(n) + tail(n + 1) + indirect_tail(n);
    for (long i = 0; i < 10; i++) sink = (table(i, n) + leaf_table(i, n)) & 7;
    sink = interpreter("\0\1\1\0\0\2") + by_value(1, wide) + cold_part(n) + vectors(n);
}

#ifdef SHAPES_ONLY
// formats/program.c has the rest.
#elif !defined ALONE
#include <unistd.h>
static void leave(void) { _exit(0); }

int main(int argc, char **argv) {
    everything(argc);
    leave();
}
#else
long system_call(long a, long b, long c, long d, long number);
void restorer(void);
#if defined __aarch64__
enum { EXIT = 94, SIGACTION = 134, GETPID = 172, KILL = 129 };
__asm__(".text\n .globl _start\n _start: mov x29, 0\n mov x30, 0\n bl begin\n"
        ".type system_call, %function\n system_call: mov x8, x4\n svc 0\n ret\n .size system_call, .-system_call\n"
        "nop\n restorer: mov x8, 139\n svc 0\n");
#elif defined __arm__
enum { EXIT = 248, SIGACTION = 174, GETPID = 20, KILL = 37 };
__asm__(".text\n .globl _start\n .type _start, %function\n _start: mov fp, #0\n mov lr, #0\n bl begin\n"
        ".type system_call, %function\n system_call: push {r7}\n ldr r7, [sp, #4]\n svc 0\n pop {r7}\n bx lr\n"
        ".size system_call, .-system_call\n"
        "nop\n .type restorer, %function\n restorer: mov r7, #173\n svc 0\n");
#elif defined __riscv
enum { EXIT = 94, SIGACTION = 134, GETPID = 172, KILL = 129 };
__asm__(".text\n .globl _start\n _start: .option push\n .option norelax\n lla gp, __global_pointer$\n .option pop\n"
        "call begin\n .type system_call, %function\n system_call: mv a7, a4\n ecall\n ret\n"
        ".size system_call, .-system_call\n restorer: li a7, 139\n ecall\n");
#endif

void *memcpy(void *to, const void *from, __SIZE_TYPE__ size) {
    while (size--) ((volatile char *)to)[size] = ((const char *)from)[size];
    return to;
}
__attribute__((weak)) void __aeabi_unwind_cpp_pr0(void) {}
__attribute__((weak)) void __aeabi_unwind_cpp_pr1(void) {}

static void leave(void) { for (;;) system_call(0, 0, 0, 0, EXIT); }
static void handler(int signal) { sink = spills(signal, 1, 2, 3, 4, 5, 6, 7, 8, 9) & 1; }

FN long interrupted(void) {
    enum { SA_SIGINFO = 4, SA_RESTORER = 0x4000000, SIGUSR1 = 10 };
    /* RISC-V has no sa_restorer: there the third word is a part of the mask. */
    static long action[5] = {(long)handler, SA_SIGINFO | SA_RESTORER,
#ifndef __riscv
                             (long)restorer
#endif
    };
    system_call(SIGUSR1, (long)action, 0, 8, SIGACTION);
    return system_call(system_call(0, 0, 0, 0, GETPID), SIGUSR1, 0, 0, KILL) + 1;
}

void begin(void) {
    sink = interrupted();
    everything(2);
    leave();
}
#endif
