// build: cc -O2 -DJITDUMP $SRC -o $OUT
// build: cc -O2 -DJITDUMP -DFRAME_POINTERS $SRC -o $OUT
// build: cc -O2 -DJITDUMP -DUNWINDING $SRC -o $OUT
// build: cc -O2 -DFRAME_POINTERS $SRC -o $OUT
// build: cc -O2 $SRC -o $OUT
// build: cc -O2 -DTRAMPOLINES $SRC -o $OUT
// why: a JIT compiler that reuses addresses and moves code. It describes the code in a jitdump (1, 2), by unwinding
//      records and zeros (3), not at all (4, 5), or as CPython does, by a perf map of copies of a trampoline (6)
// no-step: its files are read by a perf session, in `stepped/generated.rs`, which takes it for process 10
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static uint8_t *memory, *at, buffer[512];
static int file;
/* The clock: how often the memory has been made executable. A record belongs to the next such time. */
static uint64_t now = 1;

#define PUT(type, ...) put((type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__}))
static void put(const void *bytes, size_t size) { at = (uint8_t *)memcpy(at, bytes, size) + size; }

static void flush(void) {
    if (write(file, buffer, at - buffer) != at - buffer) exit(1);
}

__attribute__((noinline)) static long leaf(long n) { return n + 1; }

__attribute__((noinline)) static long run(void *code) {
    if (mprotect(memory, 4096, PROT_READ | PROT_EXEC)) exit(1);
    long result = ((long (*)(long, void *, void *, void *))code)(1, leaf, 0, memory);
    now++;
    return mprotect(memory, 4096, PROT_READ | PROT_WRITE) + result;
}

#ifdef TRAMPOLINES
/* Calls its fourth argument, which then calls its second. */
__asm__(".text\n.globl _Py_trampoline_func_start, _Py_trampoline_func_end\n"
        "_Py_trampoline_func_start: sub $8, %rsp; xchg %rsi, %rcx; call *%rsi; add $8, %rsp; ret\n"
        "_Py_trampoline_func_end:");
extern const uint8_t _Py_trampoline_func_start[], _Py_trampoline_func_end[];

static void put_hex(uint64_t number) {
    for (int shift = 44; shift >= 0; shift -= 4) *at++ = "0123456789abcdef"[number >> shift & 15];
    *at++ = ' ';
}

static long compile_and_run(void) {
    size_t size = _Py_trampoline_func_end - _Py_trampoline_func_start;
    file = open("perf-10.map", O_WRONLY | O_CREAT, 0600);
    for (int copy = 0; copy < 2; copy++) {
        memcpy(memory + copy * size, _Py_trampoline_func_start, size);
        at = buffer;
        put_hex((uint64_t)memory + copy * size);
        put_hex(size);
        put(copy ? "py::outer\n" : "py::inner\n", 10);
        flush();
    }
    return run(memory + size) - 2;
}
#else
static void begin_record(uint32_t kind) {
    at = buffer;
    PUT(uint32_t, kind, 0);
    PUT(uint64_t, now);
}

static void end_record(void) {
    memcpy(buffer + 4, &(uint32_t){at - buffer}, 4);
#ifdef JITDUMP
    flush();
#endif
}

/* Makes a function with `locals` bytes in its frame, which calls `callee`. Returns its size. */
static size_t compile(uint8_t *code, const char *name, uint8_t locals, void *callee) {
    at = code;
#ifdef FRAME_POINTERS
    PUT(uint8_t, 0x55, 0x48, 0x89, 0xe5); /* push %rbp; mov %rsp, %rbp */
#else
    PUT(uint8_t, 0x53); /* push %rbx */
#endif
    PUT(uint8_t, 0x48, 0x83, 0xec, locals, 0x48, 0xb8); /* sub $locals, %rsp; mov $callee, %rax */
    PUT(void *, callee);
    PUT(uint8_t, 0xff, 0xd0); /* call *%rax */
#ifdef FRAME_POINTERS
    PUT(uint8_t, 0xc9, 0xc3); /* leave; ret */
#else
    PUT(uint8_t, 0x48, 0x83, 0xc4, locals, 0x5b, 0xc3); /* add $locals, %rsp; pop %rbx; ret */
#endif
    size_t size = at - code;
#ifdef UNWINDING
    begin_record(4);
    PUT(uint64_t, 60, 0, 60);
    /* A CIE with relative addresses, an FDE with a row after each change of sp, and the end. */
    PUT(uint8_t, 20, 0, 0, 0, 0, 0, 0, 0, 1, 'z', 'R', 0, 1, 0x78, 16, 1, 0x1b, 0x0c, 7, 8, 0x90, 1, 0, 0);
    PUT(int32_t, 28, 28, -((size + 7) & ~7) - 32, size);
    PUT(uint8_t, 0, 0x41, 0x0e, 16, 0x83, 2, 0x44, 0x0e, 16 + locals, 0x50, 0x0e, 16, 0x41, 0x0e, 8, 0xc3);
    PUT(int32_t, 0);
    end_record();
#endif
    begin_record(0);
    PUT(uint32_t, 10, 10);
    PUT(uint64_t, (uint64_t)code, (uint64_t)code, size, now);
    put(name, strlen(name) + 1);
    put(code, size);
#ifdef UNWINDING
    memset(at - size, 0, size);
#endif
    end_record();
    return size;
}

static long compile_and_run(void) {
#ifdef JITDUMP
    file = open("jit-10.dump", O_RDWR | O_CREAT, 0600);
    at = buffer;
    PUT(uint32_t, 0x4a695444, 1, 40, 62, 0, 10);
    PUT(uint64_t, 0, 0);
    flush();
    if (mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0) == MAP_FAILED) exit(1);
#endif
    uint8_t *inner = memory + 0x40, *outer = memory + 0x80, *moved = memory + 0xc0;
    compile(inner, "inner", 16, leaf);
    compile(outer, "outer", 48, inner);
    long sum = run(outer);

    compile(inner, "second", 64, leaf);
    size_t size = compile(outer, "outer", 32, inner);
    sum += run(outer);

    memcpy(moved, outer, size);
    begin_record(1);
    PUT(uint32_t, 10, 10);
    PUT(uint64_t, (uint64_t)moved, (uint64_t)outer, (uint64_t)moved, size, 2);
    end_record();
    return sum + run(moved) - 6;
}
#endif

int main(void) {
    memory = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return compile_and_run();
}
