// build: cc -O2 $SRC -o $OUT
// build: cc -O2 -DFDE $SRC -o $OUT
// why: a stack-probe helper walks rsp down in a loop and puts it back by a register; it has no FDE (1) or an FDE without rows (2)
// partial: 1 2
#include <stdlib.h>
#ifdef FDE
#define BEGIN ".cfi_startproc\n"
#define END ".cfi_endproc\n"
#else
#define BEGIN ""
#define END ""
#endif
void probe(long);
static volatile long sink;
__asm__(".text\n .type probe,@function\n probe:" BEGIN "mov %rdi,%rcx\n 1: sub $4096,%rsp\n orq $0,(%rsp)\n sub $4096,%rcx\n jg 1b\n add %rdi,%rsp\n ret\n" END ".size probe,.-probe\n");
__attribute__((noinline)) long litter(long depth) { return depth ? sink += litter(depth - 1) : 0; }
__attribute__((noinline)) long roomy(void) { litter(900); probe(3 * 4096); return sink; }
int main(int argc, char **argv) {
    for (long i = argc > 1 ? atol(argv[1]) : 1; i > 0; i--) roomy();
    return 0;
}
