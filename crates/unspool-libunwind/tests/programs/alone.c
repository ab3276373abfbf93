// A cursor in the places where gperftools and crash handlers use one. It declares the ABI itself, so it needs no
// libunwind.
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#ifdef __x86_64__
#define UNW(name) _ULx86_64_##name
enum { IP = 16, SP = 7, SCRATCH = 0, PRESERVED = 12 };
#define PRESERVED_NAME "r12"
#else
#define UNW(name) _ULaarch64_##name
enum { IP = 30, SP = 31, SCRATCH = 9, PRESERVED = 21 };
#define PRESERVED_NAME "x21"
#endif
#define KEEP __attribute__((noipa))

typedef struct {
    uint64_t words[127];
} cursor_t;
int UNW(init_local)(cursor_t *, void *), UNW(step)(cursor_t *), UNW(get_reg)(cursor_t *, int, uint64_t *);
int UNW(get_proc_name)(cursor_t *, char *, size_t, uint64_t *), UNW(resume)(cursor_t *);
int UNW(is_signal_frame)(cursor_t *), UNW(get_proc_info)(cursor_t *, uint64_t[9]);
int unw_backtrace(uint64_t *, int), unw_backtrace2(uint64_t *, int, void *, int), bare(int (*)(void));

static char names[1024];
static int is_walking, signal_frames;
static uint64_t preserved_in_outer;

void *__libc_malloc(size_t);
void *malloc(size_t size) {
    assert(!is_walking);
    return __libc_malloc(size);
}

KEEP static int outer(int (*call)(void)) {
    register uint64_t mark __asm__(PRESERVED_NAME) = 0x1234;
    __asm__ volatile("" : "+r"(mark));
    int result = bare(call);
    __asm__ volatile("" : : "r"(mark));
    return result;
}

// Lists the names of the callers, and gives the last result of a step.
KEEP static int walk(void) {
    ucontext_t context;
    cursor_t cursor, copy;
    uint64_t value, offset, info[9];
    char name[64];
    int status;
    getcontext(&context);
    is_walking = 1, signal_frames = 0, *names = 0, errno = EDOM;
    assert(!UNW(init_local)(&copy, &context) && UNW(resume)(&copy) < 0);
    while (cursor = copy, memset(&copy, 0xff, sizeof copy), (status = UNW(step)(&cursor)) > 0) {
        copy = cursor;
        UNW(get_proc_name)(&cursor, name, sizeof name, &offset);
        strcat(strcat(names, name), " ");
        signal_frames += UNW(is_signal_frame)(&cursor);
        if (strcmp(name, "outer")) continue;
        assert(!UNW(get_reg)(&cursor, IP, &value) && value == (uintptr_t)outer + offset);
        assert(!UNW(get_proc_info)(&cursor, info) && info[0] == (uintptr_t)outer && info[1] >= value);
        assert(!UNW(get_reg)(&cursor, PRESERVED, &preserved_in_outer) && UNW(get_reg)(&cursor, SCRATCH, &value) == -3);
    }
    assert(errno == EDOM);
    is_walking = 0;
    return status;
}

KEEP static int inner(void) {
    __asm__ volatile("mov %0, %0" : "=r"(preserved_in_outer) : : PRESERVED_NAME);
    assert(walk() == 0 && !strncmp(names, "inner bare outer ", 17) && preserved_in_outer == 0x1234);
    return 0;
}

static void before_constructors(void) {
    outer(inner);
}
__attribute__((used, section(".preinit_array"))) static void (*const first)(void) = before_constructors;

static void handler(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    uint64_t all[32], same[32], interrupted[32];
    assert(walk() == 0 && strstr(names, " bare outer main ") && signal_frames == 1);
    int count = unw_backtrace(all, 32);
    assert(unw_backtrace2(same, 32, NULL, 0) == count && !memcmp(all + 1, same + 1, 8 * (count - 1)));
    assert(unw_backtrace2(interrupted, 32, context, 1) == count - 2 && !memcmp(all + 2, interrupted, 8 * (count - 2)));
}

static int interrupt(void) {
    return raise(SIGUSR1);
}

KEEP static void a_return_address_that_is_garbage_is_an_error(void) {
    ((volatile uint64_t *)__builtin_frame_address(0))[1] = (uintptr_t)names;
    assert(walk() < 0 && !strcmp(names, "a_return_address_that_is_garbage_is_an_error "));
    _exit(puts("done") < 0 || fflush(stdout));
}

KEEP static int walk_below(void *page, size_t size) {
    volatile char pad[size];
    pad[0] = (char)mprotect(page, size, PROT_NONE);
    int status = walk();
    mprotect(page, size, PROT_READ | PROT_WRITE);
    return status + pad[0];
}

KEEP static int a_protected_page_of_the_stack_is_an_error(size_t size) {
    volatile char pad[2 * size];
    pad[0] = 0;
    return walk_below((void *)((uintptr_t)__builtin_frame_address(0) & -size), size) + pad[0];
}

int main(void) {
    static char other_stack[1 << 16];
    outer(inner);
    sigaltstack(&(stack_t){.ss_sp = other_stack, .ss_size = sizeof other_stack}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO | SA_ONSTACK}, NULL);
    outer(interrupt);
    assert(a_protected_page_of_the_stack_is_an_error(getpagesize()) < 0);
    a_return_address_that_is_garbage_is_an_error();
}
