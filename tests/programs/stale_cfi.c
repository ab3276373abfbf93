// build: cc -O1 -fno-omit-frame-pointer $SRC -o $OUT
// why: CFI that misses a prologue or an epilogue, over a stack full of old return addresses
#define NOINLINE __attribute__((noinline))

typedef long callback(long);
long without_rows(callback *), without_epilogue(callback *), with_frame(callback *);

__asm__(".text\n"
        "without_rows: .cfi_startproc\n"
        "  sub $24,%rsp\n call *%rdi\n add $24,%rsp\n ret\n .cfi_endproc\n"
        "without_epilogue: .cfi_startproc\n"
        "  push %rbx\n .cfi_def_cfa_offset 16\n push %r12\n .cfi_def_cfa_offset 24\n"
        "  push %rax\n .cfi_def_cfa_offset 32\n"
        "  call *%rdi\n add $8,%rsp\n pop %r12\n pop %rbx\n ret\n .cfi_endproc\n"
        "with_frame: .cfi_startproc\n"
        "  push %rbp\n .cfi_def_cfa_offset 16\n .cfi_offset %rbp,-16\n"
        "  mov %rsp,%rbp\n .cfi_def_cfa_register %rbp\n"
        "  call *%rdi\n pop %rbp\n ret\n .cfi_endproc\n");

static volatile long sink;

NOINLINE static long leaf(long n) { return sink + n; }

NOINLINE static long litter(long depth) { return depth ? sink += litter(depth - 1) : 0; }

NOINLINE static long caller(void) {
    litter(9);
    without_rows(leaf);
    litter(9);
    without_epilogue(leaf);
    return with_frame(leaf) + 1;
}

int main(void) { return caller() & 0; }
