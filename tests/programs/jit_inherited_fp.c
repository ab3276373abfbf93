// build: cc -O1 -fno-omit-frame-pointer $SRC -o $OUT
// why: generated code leaves its caller's frame pointer in place, which leads past that caller
// partial: 1
#include <string.h>
#include <sys/mman.h>

typedef long callback(long);

/* sub $24,%rsp; call *%rsi; add $24,%rsp; ret */
static const unsigned char code[] = {0x48, 0x83, 0xec, 0x18, 0xff, 0xd6, 0x48, 0x83, 0xc4, 0x18, 0xc3};

__attribute__((noinline)) static long leaf(long n) { return n + 1; }

__attribute__((noinline)) static long enter(void *generated) {
    return ((long (*)(long, callback *))generated)(1, leaf) + 1;
}

int main(void) {
    void *memory = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(memory, code, sizeof code);
    return mprotect(memory, 4096, PROT_READ | PROT_EXEC) || enter(memory) != 3;
}
