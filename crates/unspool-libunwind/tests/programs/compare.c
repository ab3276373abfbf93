// Puts the same questions to this library, which it links, and to the real libunwind, which it loads apart. Both walk
// this process, a child by `_UPT_accessors`, and this process again by accessors such as perf's.
#define _GNU_SOURCE
#include <alloca.h>
#include <assert.h>
#include <dlfcn.h>
#include <libunwind-ptrace.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../../../unspool-capi/tests/programs/jit.h"

#define KEEP __attribute__((noipa))
#define TEXT(name) #name
#define NAME(name) TEXT(name)
#define search_table UNW_OBJ(dwarf_search_unwind_table)
int search_table(unw_addr_space_t, unw_word_t, unw_dyn_info_t *, unw_proc_info_t *, int, void *);

static void *real_library;
#define REAL(name) ((typeof(&(name)))dlsym(real_library, NAME(name)))
// The function of one side: 0 is ours.
#define OF(side, name) ((side) ? REAL(name) : &(name))
#define SAME(ours, theirs) same((ours), (theirs), #ours)

static unw_word_t current_ip;
static long frames;

static long same(long ours, long theirs, const char *what) {
    Dl_info info = {0};
    if (ours == theirs) return ours;
    dladdr((void *)current_ip, &info);
    fprintf(stderr, "%s is %#lx and not %#lx, at %s+%#lx\n", what, ours, theirs, info.dli_fname,
            current_ip - (unw_word_t)info.dli_fbase);
    _exit(1);
}

static void compare_name(unw_cursor_t cursors[2], size_t size) {
    char names[2][64] = {"", ""};
    unw_word_t offsets[2] = {0, 0};
    int status = SAME(unw_get_proc_name(cursors, names[0], size, offsets),
                      REAL(unw_get_proc_name)(cursors + 1, names[1], size, offsets + 1));
    // Where it finds no name, libunwind may leave a distant symbol's in the buffer.
    if (status != -UNW_ENOINFO) SAME(strcmp(names[0], names[1]), 0);
    if (status == 0) SAME(offsets[0], offsets[1]);
}

static void compare_frame(unw_cursor_t cursors[2], int has_all_registers, int has_names) {
    const unsigned preserved = 1 << UNW_X86_64_RBX | 1 << UNW_X86_64_RBP | 15 << UNW_X86_64_R12 | 1 << UNW_REG_SP |
                               1 << UNW_REG_IP | 1 << UNW_X86_64_CFA;
    unw_get_reg(cursors, UNW_REG_IP, &current_ip);
    has_all_registers |= SAME(unw_is_signal_frame(cursors), REAL(unw_is_signal_frame)(cursors + 1));
    for (int number = UNW_X86_64_CFA + 1; number >= 0; number--) {
        unw_word_t values[2] = {0, 0};
        if (!has_all_registers && number <= UNW_X86_64_CFA && !(preserved >> number & 1)) continue;
        SAME(unw_get_reg(cursors, number, values), REAL(unw_get_reg)(cursors + 1, number, values + 1));
        SAME(values[0], values[1]);
    }
    if (has_names) compare_name(cursors, 64), compare_name(cursors, 4);
    // The real one changes its cursor here.
    unw_cursor_t copy = cursors[1];
    unw_proc_info_t ours, theirs;
    SAME(unw_get_proc_info(cursors, &ours), REAL(unw_get_proc_info)(&copy, &theirs));
    SAME(ours.start_ip, theirs.start_ip), SAME(ours.end_ip, theirs.end_ip);
    SAME(ours.lsda, theirs.lsda), SAME(ours.handler, theirs.handler);
    frames++;
}

static void compare_walk(unw_cursor_t cursors[2], int has_names) {
    compare_frame(cursors, 1, has_names);
    while (SAME(unw_step(cursors), REAL(unw_step)(cursors + 1)) > 0)
        compare_frame(cursors, 0, has_names);
    unw_word_t ends[2];
    SAME(unw_get_reg(cursors, UNW_REG_IP, ends), REAL(unw_get_reg)(cursors + 1, UNW_REG_IP, ends + 1));
    SAME(ends[0], ends[1]);
}

// These accessors are given a context, and tell of nothing but `.eh_frame_hdr`.
static unw_addr_space_t spaces[2];
static int own_memory;

static int find_proc_info(unw_addr_space_t space, unw_word_t ip, unw_proc_info_t *info, int needs_cfi, void *arg) {
    struct dl_find_object object;
    if (_dl_find_object((void *)ip, &object)) return -UNW_ENOINFO;
    const uint32_t *header = object.dlfo_eh_frame;
    unw_dyn_info_t table = {.format = UNW_INFO_FORMAT_REMOTE_TABLE,
                            .start_ip = (unw_word_t)object.dlfo_map_start,
                            .end_ip = (unw_word_t)object.dlfo_map_end,
                            .u.rti = {0, (unw_word_t)header, header[2], (unw_word_t)(header + 3)}};
    return OF(space == spaces[1], search_table)(space, ip, &table, info, needs_cfi, arg);
}

static int access_mem(unw_addr_space_t space, unw_word_t address, unw_word_t *value, int is_write, void *arg) {
    (void)space, (void)arg;
    return !is_write && pread(own_memory, value, 8, (off_t)address) == 8 ? 0 : -UNW_EINVAL;
}

static int no_list(unw_addr_space_t space, unw_word_t *list, void *arg) {
    return (void)space, (void)list, (void)arg, -UNW_ENOINFO;
}

static void compare_context(unw_context_t *context, int flags) {
    unw_cursor_t cursors[2];
    SAME(unw_init_local2(cursors, context, flags), REAL(unw_init_local2)(cursors + 1, context, flags));
    compare_walk(cursors, 1);
    SAME(unw_init_remote(cursors, spaces[0], context), REAL(unw_init_remote)(cursors + 1, spaces[1], context));
    compare_walk(cursors, 0);
}

KEEP static void compare_here(void) {
    unw_context_t context;
    void *ours[64], *theirs[64];
    unw_getcontext(&context);
    compare_context(&context, 0);
    int count = SAME(unw_backtrace(ours, 64), REAL(unw_backtrace)(theirs, 64));
    SAME(memcmp(ours + 1, theirs + 1, (count - 1) * sizeof *ours), 0);
}

static void (*leaf)(void);

static void clean_up(volatile char **pad) {
    **pad = 0;
}

// It has a frame pointer and an exception table, and keeps its arguments in registers.
KEEP static long descend(long depth, long a, long b, long c) {
    volatile char *pad __attribute__((cleanup(clean_up))) = alloca(depth * 24 + 1);
    return (depth ? descend(depth - 1, a * 3, b + 5, c ^ a) : (leaf(), 0)) + a * b * c;
}

static int order(const void *left, const void *right) {
    return (int)descend(3, 7, 11, 13) + (left < right);
}

static void *chain(void *unused) {
    qsort((int[]){1, 2}, 2, sizeof(int), order);
    return unused;
}

static void handler(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    compare_here();
    compare_context(context, UNW_INIT_SIGNAL_FRAME);
}

static void interrupt(void) {
    raise(SIGUSR1);
}

static void stop(void) {
    raise(SIGSTOP);
}

// Compares at each instruction of the child's way back out of the chain.
static void compare_child(void) {
    int status;
    pid_t child = fork();
    if (!child) {
        ptrace(PTRACE_TRACEME, 0, 0, 0);
        leaf = stop, chain(NULL), stop(), _exit(0);
    }
    unw_addr_space_t traced[2];
    void *threads[2];
    for (int side = 0; side < 2; side++) {
        traced[side] = OF(side, unw_create_addr_space)(OF(side, _UPT_accessors), 0);
        threads[side] = OF(side, _UPT_create)(child);
    }
    waitpid(child, &status, 0);
    int steps = 0;
    do {
        unw_cursor_t cursors[2];
        if (steps == 20) unw_set_caching_policy(traced[0], UNW_CACHE_GLOBAL);
        SAME(unw_init_remote(cursors, traced[0], threads[0]),
             REAL(unw_init_remote)(cursors + 1, traced[1], threads[1]));
        compare_walk(cursors, steps++ % 16 == 0);
    } while (!ptrace(PTRACE_SINGLESTEP, child, 0, 0) && waitpid(child, &status, 0) && WSTOPSIG(status) == SIGTRAP);
    unw_word_t value = 0;
    assert(steps > 50 && !_UPT_access_reg(traced[0], UNW_X86_64_R13, &(unw_word_t){42}, 1, threads[0]));
    assert(!REAL(_UPT_access_reg)(traced[1], UNW_X86_64_R13, &value, 0, threads[1]) && value == 42);
    kill(child, SIGKILL);
    _UPT_destroy(threads[0]), unw_destroy_addr_space(traced[0]);
}

static int stop_in_call(void) {
    return raise(SIGSTOP) + 1;
}

// The real one knows nothing of GDB's interface.
static void registered_code_is_crossed_and_named(void) {
    pid_t child = fork();
    if (!child) ptrace(PTRACE_TRACEME, 0, 0, 0), _exit(load_jitted()(stop_in_call));
    waitpid(child, NULL, 0);
    unw_cursor_t cursor;
    char name[64];
    int status, has_name = 0;
    assert(!unw_init_remote(&cursor, unw_create_addr_space(&_UPT_accessors, 0), _UPT_create(child)));
    while ((status = unw_step(&cursor)) > 0)
        has_name |= !unw_get_proc_name(&cursor, name, sizeof name, NULL) && !strcmp(name, "jitted");
    kill(child, SIGKILL);
    assert(has_name && status == 0);
}

static int compare_remotely(void) {
    unw_context_t context;
    unw_cursor_t cursors[2];
    unw_getcontext(&context);
    SAME(unw_init_remote(cursors, spaces[0], &context), REAL(unw_init_remote)(cursors + 1, spaces[1], &context));
    return compare_walk(cursors, 0), 0;
}

// Ours caches and is not flushed, as under perf. The real one does not cache.
static void a_library_in_the_place_of_another_gets_its_own_rules(void) {
    for (int turn = 0; turn < 3; turn++) {
        void *library = dlopen(turn % 2 ? "./bare600.so" : "./bare200.so", RTLD_NOW);
        ((jitted_fn *)dlsym(library, "bare"))(compare_remotely);
        dlclose(library);
    }
}

static int refuse(unw_addr_space_t space, unw_word_t ip, unw_proc_info_t *info, int needs_cfi, void *arg) {
    return (void)space, (void)ip, (void)info, (void)needs_cfi, (void)arg, -UNW_ESTOPUNWIND;
}

static void compare_the_rest(unw_accessors_t accessors) {
    unw_context_t context;
    unw_cursor_t cursors[2];
    unw_getcontext(&context);
    for (int number = 0; number < 20; number++) {
        SAME(strcmp(unw_strerror(2 - number), REAL(unw_strerror)(2 - number)), 0);
        SAME(strcmp(unw_regname(number), REAL(unw_regname)(number)), 0);
        SAME(unw_is_fpreg(number), REAL(unw_tdep_is_fpreg)(number));
    }
    SAME(unw_init_local2(cursors, &context, 9), REAL(unw_init_local2)(cursors + 1, &context, 9));
    SAME(!unw_create_addr_space(&accessors, __BIG_ENDIAN), !REAL(unw_create_addr_space)(&accessors, __BIG_ENDIAN));
    accessors.find_proc_info = refuse;
    for (int side = 0; side < 2; side++)
        OF(side, unw_init_remote)(cursors + side, OF(side, unw_create_addr_space)(&accessors, 0), &context);
    for (int turn = 0; turn < 2; turn++)
        SAME(unw_step(cursors), REAL(unw_step)(cursors + 1));
}

int main(void) {
    real_library = dlopen("./libreal.so", RTLD_NOW | RTLD_DEEPBIND);
    assert(real_library && REAL(unw_step) != unw_step);
    own_memory = fileno(fopen("/proc/self/mem", "r"));
    unw_accessors_t accessors = {.find_proc_info = find_proc_info,
                                 .put_unwind_info = unw_get_accessors(unw_local_addr_space)->put_unwind_info,
                                 .get_dyn_info_list_addr = no_list,
                                 .access_mem = access_mem,
                                 .access_reg = unw_get_accessors(unw_local_addr_space)->access_reg};
    for (int side = 0; side < 2; side++)
        spaces[side] = OF(side, unw_create_addr_space)(&accessors, 0);

    pthread_t thread;
    sigaltstack(&(stack_t){.ss_sp = malloc(1 << 18), .ss_size = 1 << 18}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO | SA_ONSTACK}, NULL);
    for (int turn = 0; turn < 4; turn++) {
        leaf = turn % 2 ? interrupt : compare_here;
        if (turn == 2) unw_set_caching_policy(spaces[0], UNW_CACHE_GLOBAL);
        chain(NULL);
        assert(!pthread_create(&thread, NULL, chain, NULL) && !pthread_join(thread, NULL));
    }
    a_library_in_the_place_of_another_gets_its_own_rules();
    compare_child();
    compare_the_rest(accessors);
    registered_code_is_crossed_and_named();
    assert(frames > 500);
    puts("done");
}
