// guards: bad frames that lead into a protected page inside the thread's own stack, as where a fiber and its guard page
// are carved from a local array. No walk may fault, also when earlier ones have read that page.
#include "chain.h"

#include <alloca.h>
#include <setjmp.h>

enum { AREA = 16 * PAGE };
static char *guard, *stale;
static int found;

static char *page_of(const volatile void *address) {
    return (char *)((uintptr_t)address & -getpagesize());
}

static void protect(int access) {
    assert(!mprotect(guard, getpagesize(), access));
}

KEEP static void walk(void) {
    uint64_t addresses[DEPTH];
    unspool_trace trace = {.size = sizeof trace, .capacity = DEPTH, .addresses = addresses};
    found = unspool_backtrace((void **)addresses, DEPTH);
    assert(unspool_trace_here(&trace) == UNSPOOL_OK && trace.count == (size_t)found);
}

// Walks while its caller's frame pointer seems to be `stale`, if that is set.
KEEP static void spoil(void) {
    char *volatile *record = __builtin_frame_address(0), *saved = *record;
    *record = stale ?: saved;
    walk();
    *record = saved;
}

// Its CFA depends on the frame pointer.
KEEP static void framed(size_t padding) {
    volatile char *pad = alloca(padding + 1);
    spoil();
    pad[0] = 0;
}

// Leaves dead frames, every step of which has been walked.
static void (*volatile deeper)(int);
static char *dead_record;
KEEP static void leave_frames(int depth) {
    volatile char pad[400];
    if (depth)
        deeper(depth - 1);
    else
        dead_record = __builtin_frame_address(0), walk(), walk();
    pad[0] = pad[1];
}

static void sweep_frame_pointer(void) {
    for (int offset = -64; offset < getpagesize() + 64; offset += offset == 64 ? getpagesize() - 128 : 8)
        stale = NULL, framed(0), stale = guard + offset, framed(0), framed(0);
}

// Runs `body` under an array, of which a page is first readable and then not.
KEEP static void under_guard(leaf_fn *body) {
    volatile char area[AREA] = {0};
    guard = page_of(area + 2 * PAGE);
    body(), protect(PROT_NONE), body(), check_both(), protect(PROT_READ | PROT_WRITE);
}

static void stale_frame_pointer(void) {
    under_guard(sweep_frame_pointer);
}

KEEP static void over_dead_frames(size_t padding) {
    volatile char *area = alloca(padding);
    guard = page_of(stale = dead_record) + 4 * PAGE;
    protect(PROT_NONE);
    for (int i = 0; i < 3; i++)
        framed(0);
    protect(PROT_READ | PROT_WRITE), area[0] = 0;
#ifdef __x86_64__
    assert(found > 20 && found < 50);
#endif
}

// The frame pointer itself points to a readable page, which in some rounds is that of sp.
static void stale_frame_pointer_to_dead_frames(void) {
    for (size_t padding = 0; padding < 2 * PAGE; padding += 512) {
        (deeper = leave_frames)(100);
        over_dead_frames((char *)__builtin_frame_address(0) - dead_record + padding);
    }
}

static void walk_from_each_sp(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    uint64_t addresses[DEPTH];
    unspool_trace trace = {.size = sizeof trace, .capacity = DEPTH, .addresses = addresses};
    mcontext_t *registers = &((ucontext_t *)context)->uc_mcontext;
#ifdef __x86_64__
    greg_t *sp = &registers->gregs[REG_RSP], saved = *sp;
#else
    typeof(registers->sp) *sp = &registers->sp, saved = *sp;
#endif
    for (*sp = (uintptr_t)guard - PAGE; (uintptr_t)*sp < (uintptr_t)guard + PAGE; *sp += 8)
        assert(unspool_trace_interrupted(context, &trace) == UNSPOOL_OK);
    *sp = saved;
}
static void raise_signal(void) {
    raise(SIGUSR1);
}

static void garbage_context(void) {
    handle(SIGUSR1, walk_from_each_sp, 0);
    under_guard(raise_signal);
}

#ifdef __x86_64__
// Its CFI claims a frame of 3 KiB.
void false_cfi(leaf_fn *);
__asm__("false_cfi: .cfi_startproc; push %rax; .cfi_def_cfa_offset 3072; call *%rdi; pop %rax; ret; .cfi_endproc");

KEEP static void under_false_cfi(size_t padding) {
    volatile char *area = alloca(3 * PAGE), *pad = alloca(padding + 1);
    guard = page_of(area + PAGE - 1);
    false_cfi(walk), protect(PROT_NONE), false_cfi(walk), protect(PROT_READ | PROT_WRITE), pad[0] = 0;
}

static void false_rule(void) {
    for (size_t shift = 0; shift < PAGE; shift += 1024) {
        *(volatile char *)alloca(1024) = 0;
        for (size_t padding = 0; padding < PAGE; padding += 256)
            under_false_cfi(padding);
    }
}

// Enters a fiber by a jump, so that the slot of its first return address is the guard page of its neighbour.
static jmp_buf home;
KEEP __attribute__((force_align_arg_pointer)) static void aligned_walks(void) {
    walk(), walk();
}
KEEP static void fiber_entry(void) {
    aligned_walks(), longjmp(home, 1);
}

static void fiber_without_return_address(void) {
    volatile char area[AREA] = {0};
    guard = page_of(area + AREA - PAGE);
    for (volatile int round = 0; round < 2; round++) {
        protect(round ? PROT_NONE : PROT_READ);
        if (!setjmp(home)) __asm__ volatile("mov %0, %%rsp; jmp *%1" : : "r"(guard), "r"(fiber_entry));
    }
    protect(PROT_READ | PROT_WRITE);
}
#endif

#ifdef __GLIBC__
static void carved_fiber(void) {
    char area[AREA];
    ucontext_t here, fiber;
    guard = page_of(area + AREA - getpagesize());
    getcontext(&fiber);
    fiber.uc_stack = (stack_t){.ss_sp = area, .ss_size = guard - area}, fiber.uc_link = &here;
    makecontext(&fiber, sweep_frame_pointer, 0);
    walk(), protect(PROT_NONE), swapcontext(&here, &fiber), protect(PROT_READ | PROT_WRITE);
}
#endif

static void *all(void *unused) {
    CASE(stale_frame_pointer);
    CASE(stale_frame_pointer_to_dead_frames);
    CASE(garbage_context);
#ifdef __x86_64__
    CASE(false_rule);
    CASE(fiber_without_return_address);
#endif
#ifdef __GLIBC__
    CASE(carved_fiber);
#endif
    return unused;
}

int main(void) {
    all(NULL), run_thread(all, map(1 << 20), 1 << 20);
    puts("done");
}
