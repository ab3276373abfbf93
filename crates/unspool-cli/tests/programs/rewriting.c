// A JIT compiler for x86-64 that keeps no frame pointer, and puts two functions at one address in turn.
// Each call of either takes the number of turns in the first argument. With "steady" only one is used, and
// with "rare" the other is there only for moments. With "far" one is used, whose frame is built and
// taken down 128 KiB away, and with "long" 1 KiB away, beside a pointer that changes as in V8.
//
// Both spin, and then call back. Their frames differ in size, and the larger holds a decoy where the
// smaller has its return address. So a walk with the other's code finds a caller that looks right.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "pace.h"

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

enum { FAR = 128 << 10, BODY = 9, EPILOGUE = 19, MOVABS = 32 };

static unsigned char *page;
static void *decoy;
static int far;

static void put_jump(int from, int to) {
    int distance = to - from - 5;
    page[from] = 0xe9;
    memcpy(page + from + 1, &distance, 4);
}

static void compile(int size, int decoy_slot) {
    code[3] = code[22] = size;
    code[8] = decoy_slot;
    if (!far) {
        memcpy(page, code, sizeof code);
    } else if (!*page) {
        memcpy(page, code, sizeof code);
        memcpy(page + far + BODY, code + BODY, EPILOGUE - BODY);
        put_jump(BODY, far + BODY);
        put_jump(far + EPILOGUE, EPILOGUE);
        memcpy(page + far + MOVABS, "\x48\xbf", 2);
    }
    if (far && far != FAR) page[far + MOVABS + 2]++;
}

FUNCTION void small_callback(long turns) {
    for (volatile long turn = 0; turn < turns; turn++) {}
}

FUNCTION void large_callback(long turns) {
    for (volatile long turn = 0; turn < turns; turn++) {}
}

FUNCTION void note_caller(void) { decoy = __builtin_return_address(0); }

FUNCTION void never_a_caller(void (*indirect)(void)) { indirect(); }

FUNCTION void never_a_direct_caller(void) { note_caller(); }

FUNCTION void call_small(long turns) {
    compile(8, 0);
    ((Generated *)page)(turns, small_callback, decoy);
}

FUNCTION void call_large(long turns) {
    compile(24, 8);
    ((Generated *)page)(turns, large_callback, decoy);
}

int main(int count, char **arguments) {
    const char *mode = count > 2 ? arguments[2] : "";
    int is_steady = !strcmp(mode, "steady"), is_rare = !strcmp(mode, "rare");
    far = !strcmp(mode, "far") ? FAR : !strcmp(mode, "long") ? 1024 : 0;
    off_t size = recorded();
    page = mmap(NULL, 2 * FAR, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    await_recorder(size);

    if (is_rare) never_a_direct_caller();
    else never_a_caller(note_caller);
    // Code that stays the same runs until the test has seen enough.
    for (int round = 0; clock() < (is_steady || far == FAR ? 60 : 0.3) * CLOCKS_PER_SEC; round++) {
        if (!is_steady && !far) call_small(atol(arguments[1]));
        if (!is_rare || round % 64 == 0) call_large(atol(arguments[1]));
    }
    return 0;
}
