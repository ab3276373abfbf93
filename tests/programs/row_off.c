// build: cc -O2 $SRC -o $OUT
// why: rows that are an instruction late or early, over old return addresses of direct and indirect calls
#define NOINLINE __attribute__((noinline))

void late(void), early(void);

__asm__(".text\n"
        ".type late,@function\n late: .cfi_startproc\n"
        "  nop\n sub $64,%rsp\n nop\n .cfi_adjust_cfa_offset 64\n nop\n"
        "  add $64,%rsp\n nop\n .cfi_adjust_cfa_offset -64\n ret\n .cfi_endproc\n .size late,.-late\n"
        ".type early,@function\n early: .cfi_startproc\n"
        "  nop\n sub $64,%rsp\n .cfi_adjust_cfa_offset 64\n nop\n .cfi_adjust_cfa_offset -64\n"
        "  add $64,%rsp\n ret\n .cfi_endproc\n .size early,.-early\n");

static volatile long sink;
static long (*volatile again)(long);

NOINLINE long direct(long depth) { return depth ? sink += direct(depth - 1) : 0; }
NOINLINE long indirect(long depth) { return depth ? sink += again(depth - 1) : 0; }

int main(void) {
    again = indirect;
    direct(20), late(), direct(20), early();
    indirect(20), late(), indirect(20), early();
    return 0;
}
