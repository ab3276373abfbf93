/* The program in demo/perf.data. It has no libc and no frame pointers; demo/record builds it. */
#define NOINLINE __attribute__((noipa))
#define COUNT 2048

static unsigned numbers[COUNT], scratch[COUNT];
static unsigned long seed = 1;
static volatile unsigned long sink;

static inline unsigned next_random(void) {
    seed = seed * 6364136223846793005ul + 1442695040888963407ul;
    return seed >> 33;
}

NOINLINE static void shuffle(void) {
    for (int round = 0; round < 8; round++)
        for (int i = 0; i < COUNT; i++)
            numbers[i] ^= next_random();
}

NOINLINE static void merge(unsigned *all, int half, int count) {
    int left = 0, right = half;
    for (int i = 0; i < count; i++)
        scratch[i] = right == count || (left < half && all[left] <= all[right]) ? all[left++] : all[right++];
    for (int i = 0; i < count; i++)
        all[i] = scratch[i];
}

NOINLINE static void sort(unsigned *all, int count) {
    if (count < 2)
        return;
    sort(all, count / 2);
    sort(all + count / 2, count - count / 2);
    merge(all, count / 2, count);
    sink++;
}

NOINLINE static unsigned long hash(const unsigned *all, int count) {
    unsigned long value = 14695981039346656037ul;
    for (int i = 0; i < count; i++)
        value = (value ^ all[i]) * 1099511628211ul;
    return value;
}

/* A tail call, so this function is never on the stack. */
NOINLINE static unsigned long checksum(void) {
    return hash(numbers, COUNT);
}

/* Its large frames take the deepest calls beyond the recording's 1 KiB snapshots. */
NOINLINE static void search(int depth) {
    volatile char path[160];
    path[depth] = checksum() + checksum() + checksum();
    if (depth < 6)
        search(depth + 1);
    sink += path[depth];
}

NOINLINE static int run(void) {
    for (int round = 0; round < 2000; round++) {
        shuffle();
        sort(numbers, COUNT);
        search(0);
    }
    return 0;
}

NOINLINE int main(void) {
    sink = run();
    return 0;
}

__asm__(".text\n.globl _start\n.type _start, @function\n_start:\n"
        ".cfi_startproc\n.cfi_undefined rip\n"
        "call main\nmov %eax, %edi\nmov $60, %eax\nsyscall\n"
        ".cfi_endproc\n.size _start, . - _start\n");
