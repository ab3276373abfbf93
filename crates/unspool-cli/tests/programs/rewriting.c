// A JIT compiler for x86-64 that keeps no frame pointer, and puts two functions at one address in turn.
// Each call of either takes the number of turns in the first argument; with a second, only one is used.
//
// Both spin, and then call back. Their frames differ in size, and the larger holds a decoy where the
// smaller has its return address. So a walk with the other's code finds a caller that looks right.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

// Aligned alike, the two callbacks take the same time.
#define FUNCTION __attribute__((noipa, aligned(64)))

typedef void Generated(long turns, void (*callback)(long), void *decoy);

static unsigned char code[] = {
    0x48, 0x83, 0xec, 0,          // sub rsp, SIZE
    0x48, 0x89, 0x54, 0x24, 0,    // mov [rsp + DECOY], rdx
    0x48, 0x89, 0xf8,             // mov rax, rdi
    0x48, 0xff, 0xc8, 0x75, 0xfb, // 1: dec rax; jnz 1b
    0xff, 0xd6,                   // call rsi
    0x48, 0x83, 0xc4, 0,          // add rsp, SIZE
    0xc3,                         // ret
};

static void *page, *decoy;

static void compile(int size, int decoy_slot) {
    code[3] = code[22] = size;
    code[8] = decoy_slot;
    memcpy(page, code, sizeof code);
}

FUNCTION void small_callback(long turns) {
    for (volatile long turn = 0; turn < turns; turn++) {}
}

FUNCTION void large_callback(long turns) {
    for (volatile long turn = 0; turn < turns; turn++) {}
}

FUNCTION void note_caller(void) { decoy = __builtin_return_address(0); }

FUNCTION void never_a_caller(void (*indirect)(void)) { indirect(); }

FUNCTION void call_small(long turns) {
    compile(8, 0);
    ((Generated *)page)(turns, small_callback, decoy);
}

FUNCTION void call_large(long turns) {
    compile(24, 8);
    ((Generated *)page)(turns, large_callback, decoy);
}

int main(int count, char **arguments) {
    page = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    never_a_caller(note_caller);
    while (clock() < CLOCKS_PER_SEC / 2) {
        if (count == 2) call_small(atol(arguments[1]));
        call_large(atol(arguments[1]));
    }
    return 0;
}
