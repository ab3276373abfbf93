// steps PLUGIN STRIDE [cancel]: interrupts backtraces at every instruction, with another backtrace, a fork, a
// `siglongjmp` and, for a library built for release, a cancellation. Each is done to a process's first walks, and to
// walks whose rules are cached. Only each STRIDE-th instruction gets a fork or a jump.
//
// x86-64 single-steps by its trap flag. aarch64 has none, so a fast timer interrupts many rounds.
#include "chain.h"

#include <setjmp.h>
#include <sys/time.h>

// A child goes on, jumps or is cancelled. The parent jumps only at cached walks, which it can repeat.
enum action { NEST, FORK, JUMP_HERE };
enum child { GO_ON, JUMP, CANCEL };

static enum action action;
static volatile long steps, stride, jump_at;
static volatile int is_stepping, is_child, may_cancel;
static sigjmp_buf back;
static enter_fn *plugin, *generated;

KEEP static void set_stepping(int is_on) {
    is_stepping = is_on;
#ifdef __x86_64__
    __asm__ volatile("pushf; andq $~0x100, (%%rsp); or %0, (%%rsp); popf" : : "r"(is_on ? 0x100L : 0) : "memory", "cc");
#endif
}

// Walks through code that no walk has met, so that it needs the scratch memory that the interrupted one had.
static void finish_child(void *unused) {
    (void)unused;
    truth.count = 0;
    void *code = map(PAGE);
    generate(code, 3, 0);
    ((enter_fn *)code)(&truth, 2, check_both);
    plugin(&truth, 2, check_both);
    _exit(0);
}

// glibc cancels a thread by this signal, so it cannot while that is blocked. `pthread_exit` unwinds in the same way.
static int can_be_cancelled(ucontext_t *context) {
    return may_cancel && !(*(uint64_t *)&context->uc_sigmask >> 31 & 1);
}

static void interrupt(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    if (!is_stepping || is_child || ++steps % stride) return;
    if (action == JUMP_HERE) {
        if (steps >= jump_at) is_stepping = 0, siglongjmp(back, 1);
    } else if (action == NEST) {
        uint64_t addresses[DEPTH];
        unspool_trace trace = {.size = sizeof trace, .capacity = DEPTH, .addresses = addresses};
        assert(unspool_trace_interrupted(context, &trace) == UNSPOOL_OK && is_whole(&trace) && backtrace_is_whole());
    } else {
        for (enum child kind = GO_ON; kind <= (can_be_cancelled(context) ? CANCEL : JUMP); kind++) {
            pid_t child = fork();
            if (child) {
                expect_success(child, (const char *[]){"going on", "jumping", "cancelling"}[kind]);
                continue;
            }
            is_child = 1;
#ifdef __x86_64__
            ((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] &= ~0x100;
#endif
            if (kind == JUMP) siglongjmp(back, 1);
            if (kind == CANCEL) pthread_exit(NULL);
            return;
        }
    }
}

KEEP static void walks(void) {
    uint64_t plain[DEPTH], addresses[DEPTH];
    unspool_trace trace = {.size = sizeof trace, .capacity = DEPTH, .addresses = addresses};
    set_stepping(stride != 0);
    int count = unspool_backtrace((void **)plain, DEPTH);
    unspool_status status = unspool_trace_here(&trace);
    uint64_t start = unspool_function_start(plain[0] - 1);
    set_stepping(0);
    assert(has_noted_frames(plain, count) && status == UNSPOOL_OK && is_whole(&trace) && start == (uintptr_t)walks);
}

// This is a tail call.
KEEP static void through_generated(void) {
    generated(&truth, 1, walks);
}

// `padding` moves the walk's frames, so that what an abandoned one left on the stack is not at once overwritten.
KEEP static void round_of_walks(size_t padding) {
    volatile char pad[padding + 1];
    pad[0] = truth.count = 0;
    pthread_cleanup_push(finish_child, NULL);
    if (!sigsetjmp(back, 1)) plugin(&truth, 1, through_generated);
    pthread_cleanup_pop(is_child);
    (void)pad[0];
}

static long mapped_pages(void) {
    long pages = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    assert(fscanf(file, "%ld", &pages) == 1 && !fclose(file));
    return pages;
}

static void run(long fork_stride) {
#ifdef __x86_64__
    handle(SIGTRAP, interrupt, 0);
    long counts[2] = {0, 0}, pages = mapped_pages();
    // A stride of zero steps through nothing. All rounds are called from one place, so that the first caches every
    // rule.
    for (volatile long round = 0; round < 2 + (action == JUMP_HERE) * counts[1] / fork_stride; round++) {
        stride = action == FORK ? fork_stride : action == NEST || round;
        steps = 0, jump_at = round < 2 ? 1L << 60 : (round - 1) * fork_stride;
        round_of_walks(round % 64 * 48);
        if (round < 2) counts[round] = steps;
    }
    // Each scratch memory that is lost for good would add some 450 pages.
    assert(counts[1] > 300 && mapped_pages() - pages < 8192);
    printf("%ld and %ld instructions\n", counts[0], counts[1]);
#else
    (void)mapped_pages;
    stride = 1;
    handle(SIGALRM, interrupt, 0);
    for (int round = 0; steps < (action == FORK ? 3000 : 30000) / fork_stride; round++) {
        generate(generated, round % 7, round % 3 * 4);
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 1 + rand() % 300}, NULL);
        round_of_walks(round % 64 * 48);
    }
    printf("%ld interruptions\n", steps);
#endif
    if (action == JUMP_HERE) fflush(stdout), finish_child(NULL);
}

int main(int count, char **words) {
    assert(count >= 3);
    may_cancel = count > 3;
    plugin = entry_of(dlopen(words[1], RTLD_NOW));
    generate(generated = map(PAGE), 1, 0);
    unspool_prepare();
    // Each action has a process of its own, in which no walk has been made.
    for (action = NEST; action <= JUMP_HERE; action++) {
        pid_t child = fork();
        if (!child) run(atol(words[2])), exit(0);
        expect_success(child, (const char *[]){"nest", "fork", "jump"}[action]);
    }
    puts("done");
}
