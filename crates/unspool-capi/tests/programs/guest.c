// guest PLUGIN OTHER_PLUGIN: backtraces in the places and conditions that a host program may have. Each case runs in a
// process of its own, in which no walk has been made. The plugins must be in the working directory.
#include "chain.h"

#include <alloca.h>
#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

static char *plugin, *other_plugin;
static int is_emulated;

static void *load(const char *path) {
    void *library = dlopen(path, RTLD_NOW);
    unspool_prepare();
    return library;
}

static void chain(void) {
    descend(&truth, 3, check_both);
}
static void *chain_in_thread(void *unused) {
    return chain(), unused;
}

static void before_constructors(void) {
    if (getenv("FROM_THE_START")) chain();
}
__attribute__((used, section(".preinit_array"))) static leaf_fn *const first = before_constructors;
__attribute__((destructor(101))) static void last(void) {
    chain();
}

static void errno_is_kept(void) {
    errno = EDOM;
    chain(), on_fiber(chain);
    assert(errno == EDOM);
}

static void no_memory_can_be_mapped(void) {
    assert(!setrlimit(RLIMIT_AS, &(struct rlimit){0, 0}));
    chain();
}

static void check_in_handler(int number, siginfo_t *info, void *context) {
    (void)number, (void)info, (void)context, check_both();
}
static void raise_signal(void) {
    raise(SIGUSR1);
}

// Installs a seccomp filter, which gives these system calls one action and all others another.
enum { KILL = (int)(1u << 31), FAIL = 0x50000, ALLOW = 0x7fff0000 };
static void filter(const int *calls, int count, int action, int otherwise) {
    enum { LOAD = 0x20, IF_EQUAL = 0x15, RETURN = 6, FILTER = 2 };
    struct rule {
        uint16_t code;
        uint8_t yes, no;
        uint32_t value;
    } rules[16] = {{LOAD, 0, 0, 0}};
    for (int i = 0; i < count; i++)
        rules[1 + i] = (struct rule){IF_EQUAL, count - i, 0, calls[i]};
    rules[count + 1] = (struct rule){RETURN, 0, 0, otherwise}, rules[count + 2] = (struct rule){RETURN, 0, 0, action};
    struct {
        unsigned short count;
        void *rules;
    } program = {count + 3, rules};
    // QEMU has no filters.
    assert(is_emulated || (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, FILTER, &program)));
}

static void only_four_system_calls_are_made(void) {
    // The rest are for `raise`, and to end.
    int allowed[] = {SYS_rt_sigprocmask, SYS_mmap,   SYS_munmap, SYS_futex,        SYS_getpid,
                     SYS_gettid,         SYS_tgkill, SYS_tkill,  SYS_rt_sigreturn, SYS_exit_group};
    enter_fn *library = entry_of(load(plugin)), *generated = map(PAGE);
    generate(generated, 2, 0);
    handle(SIGUSR1, check_in_handler, SA_ONSTACK);
    sigaltstack(&(stack_t){.ss_sp = map(1 << 16), .ss_size = 1 << 16}, NULL);
    filter(allowed, sizeof allowed / sizeof *allowed, ALLOW, KILL);
    library(&truth, 3, raise_signal), generated(&truth, 3, raise_signal), on_fiber(chain);
}

static void stacks_are_whole_where_rt_sigprocmask_is_refused(void) {
    enter_fn *library = entry_of(load(plugin));
    handle(SIGUSR1, check_in_handler, 0);
    filter((int[]){SYS_rt_sigprocmask}, 1, FAIL | EPERM, ALLOW);
    chain(), run_thread(chain_in_thread, NULL, 0), library(&truth, 3, raise_signal);
}

static char *stack_bottom;
KEEP static void walk_with_2_kib(void) {
    static uint64_t addresses[DEPTH];
    static unspool_trace trace = {.size = sizeof trace, .capacity = DEPTH, .addresses = addresses};
    volatile char *rest = alloca((char *)__builtin_frame_address(0) - stack_bottom - 2048 - 64);
    rest[0] = 0;
    assert(has_noted_frames(addresses, unspool_backtrace((void **)addresses, DEPTH)));
    assert(unspool_trace_here(&trace) == UNSPOOL_OK && is_whole(&trace) && unspool_function_start(addresses[0] - 1));
}
static void *on_a_full_stack(void *unused) {
    return entry_of(load(plugin))(&truth, 2, walk_with_2_kib), unused;
}

static void nothing_is_written_below_a_stack_with_no_guard(void) {
    enum { SIZE = 256 << 10 };
    char *memory = map(2 * SIZE);
    run_thread(on_a_full_stack, stack_bottom = memory + SIZE, SIZE);
    for (int i = 0; i < SIZE; i++)
        assert(!memory[i]);
}

static void after_overflow(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    uint64_t addresses[DEPTH];
    unspool_trace trace = {.size = sizeof trace, .capacity = DEPTH, .addresses = addresses};
    _exit(unspool_trace_interrupted(context, &trace) != UNSPOOL_OK || trace.end != UNSPOOL_END_DEPTH_LIMIT);
}
KEEP static int overflow(int depth) {
    volatile char pad[500] = {1};
    return depth ? overflow(depth + 1) + pad[0] : 0;
}
static void *overflow_in_thread(void *unused) {
    sigaltstack(&(stack_t){.ss_sp = map(1 << 16), .ss_size = 1 << 16}, NULL);
    return overflow(1), unused;
}

static void a_stack_that_has_overflowed_is_read_above_its_guard(void) {
    handle(SIGSEGV, after_overflow, SA_ONSTACK);
    run_thread(overflow_in_thread, NULL, 0);
    abort();
}

static void code_is_crossed_wherever_it_is_mapped(void) {
    char code[PAGE] = {0};
    generate(code, 2, 0);
    int files[] = {memfd_create("code", 0), open("code", O_RDWR | O_CREAT, 0700)};
    for (int i = 0; i < 2; i++) {
        assert(write(files[i], code, PAGE) == PAGE);
        ((enter_fn *)mmap(NULL, PAGE, PROT_READ | PROT_EXEC, i ? MAP_PRIVATE : MAP_SHARED, files[i], 0))(&truth, 1,
                                                                                                         check_both);
    }
}

static void code_that_is_rewritten_gets_its_new_rule(void) {
    char *arena = map(8 * PAGE);
    size_t paddings[] = {0, 600, 2 * PAGE};
    for (int i = 0; i < 3; i++)
        for (size_t start = PAGE - 32; start <= PAGE; start += sizeof(int))
            for (int units = 0; units < 3; units++) {
                memset(arena, 0, 8 * PAGE);
                generate(arena + start, units, paddings[i]);
                ((enter_fn *)(arena + start))(&truth, 1, check_both);
            }
}

KEEP static void a_stack_that_ends_in_data_has_no_frame_there(void) {
    static uint64_t data[64];
    volatile uint64_t *frame = __builtin_frame_address(0);
    uint64_t addresses[DEPTH];
    uint64_t *garbage[] = {data + 32, addresses + 64, (uint64_t *)map(PAGE) + 32, NULL};
    for (int i = 0; i < 4; i++) {
        frame[1] = (uintptr_t)garbage[i];
        assert(unspool_backtrace((void **)addresses, 8) == 1);
    }
    _exit(0);
}

#ifdef __x86_64__
// As in V8's builtins, the call is made with sp out of alignment.
enter_fn embedded;
__asm__(".text; .fill 300000, 1, 0xcc; push %rbp; mov %rsp, %rbp; ud2; .p2align 6, 0xcc\n"
        "embedded: push %rbp; mov %rsp, %rbp; push $2; call realign; add $8, %rsp; pop %rbp; ret; .p2align 6, 0xcc\n"
        "realign: .cfi_startproc; jmp realigned; .cfi_endproc");
__attribute__((used, force_align_arg_pointer)) KEEP static void realigned(void) {
    uint64_t addresses[DEPTH];
    unspool_trace trace = {.size = sizeof trace, .capacity = DEPTH, .addresses = addresses};
    assert(unspool_trace_here(&trace) == UNSPOOL_OK && is_whole(&trace));
}
static void call_embedded(void) {
    embedded(NULL, 0, NULL);
}
static void embedded_generated_code_is_crossed(void) {
    descend(&truth, 1, call_embedded);
}

// HotSpot's interpreter, between two of its dispatches. Its caller's sp is not at the end of its frame.
static void an_interpreter_gives_its_caller_the_sp_that_it_kept(void) {
    static const char dispatch[] = "\x41\x0f\xb6\x5d\x01\x41\xff\x24\xda";
    // pop rax; mov rcx, rsp; push 0; push 0; push rax; push rbp; mov rbp, rsp; push rcx; push 0; call r8;
    // mov rcx, [rbp - 8]; leave; pop rax; mov rsp, rcx; jmp rax
    static const char method[] = "\x58\x48\x89\xe1\x6a\0\x6a\0\x50\x55\x48\x89\xe5\x51\x6a\0\x41\xff\xd0"
                                 "\x48\x8b\x4d\xf8\xc9\x58\x48\x89\xcc\xff\xe0";
    char *code = mempcpy((char *)map(PAGE) + 64, dispatch, 9);
    memcpy(mempcpy(code, method, sizeof method), dispatch, 9);
    for (int i = 0; i < 2; i++)
        ((void (*)(volatile struct truth *, int, leaf_fn *, int, enter_fn *))code)(&truth, 1, check_both, 0, descend);
}
#endif

#ifdef __x86_64__
static void check_interrupted(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    uint64_t addresses[DEPTH], *caller = (uint64_t *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RDX];
    unspool_trace trace = {.size = sizeof trace, .capacity = DEPTH, .addresses = addresses};
    assert(unspool_trace_interrupted(context, &trace) == UNSPOOL_OK && is_whole(&trace) && addresses[1] == *caller);
}

static void interrupted_code_that_is_rewritten_gets_its_new_rule(void) {
    // mov rdx, rsp; push rdx; push 0; sub rsp, n; int3; 200 of nop; add rsp, n + 16; ret
    uint8_t *code = map(PAGE), *end = memset(mempcpy(code, "\x48\x89\xe2\x52\x6a\0\x48\x83\xec\0\xcc", 11), 0x90, 200);
    memcpy(end + 200, "\x48\x83\xc4\0\xc3", 5);
    handle(SIGTRAP, check_interrupted, 0);
    for (int i = 0; i < 8; i++) {
        code[9] = 8 + i / 2 * 16, end[203] = code[9] + 16;
        descend(&truth, 1, (leaf_fn *)code);
    }
}
#endif

#ifdef __GLIBC__
static void a_library_in_another_namespace_is_crossed(void) {
    entry_of(dlmopen(LM_ID_NEWLM, plugin, RTLD_NOW))(&truth, 3, check_both);
}

void __register_frame(void *), __deregister_frame(void *);
const void *_Unwind_Find_FDE(void *pc, void *bases);
static uint8_t *registered;

KEEP static void check_by_cfi(void) {
    uint64_t addresses[DEPTH];
    uint8_t methods[DEPTH];
    unspool_trace trace = {.size = sizeof trace, .capacity = DEPTH, .addresses = addresses, .methods = methods};
    assert(unspool_trace_here(&trace) == UNSPOOL_OK && is_whole(&trace));
    assert(methods[3] == UNSPOOL_METHOD_CFI && unspool_function_start(addresses[2] - 1) == (uintptr_t)registered);
}

static void *register_and_unmap(void *unused) {
    for (;;) {
        // A CIE, and an FDE for one byte at address 1.
        uint32_t *table = memcpy(map(PAGE), (uint32_t[]){12, 0, 0x78010001, 16, 20, 20, 1, 0, 1, 0, 0}, 44);
        __register_frame(table), __deregister_frame(table), munmap(table, PAGE);
    }
    return unused;
}

static void cfi_that_another_thread_unmaps_causes_no_fault(void) {
    pthread_t thread;
    char *code = map(PAGE);
    assert(!pthread_create(&thread, NULL, register_and_unmap, NULL));
    for (int i = 0; i < 50000; i++)
        assert(!unspool_function_start((uintptr_t)code));
}

// As V8 does. The kernel closes the key to a handler. Where there are no keys, this is a plain `mprotect`.
static void code_under_a_protection_key_is_crossed_in_a_handler(void) {
    enter_fn *generated = map(PAGE);
    generate(generated, 2, 0);
    assert(!pkey_mprotect(generated, PAGE, PROT_READ | PROT_EXEC, pkey_alloc(0, 0)));
    handle(SIGUSR1, check_in_handler, 0);
    for (int i = 0; i < 2; i++)
        generated(&truth, 3, raise_signal), generated(&truth, 3, check_both);
}

#ifdef __x86_64__
static void walk_only(void) {
    backtrace_is_whole();
}

static void cfi_is_used_that_was_registered_after_a_walk(void) {
    // sub rsp, [rip + 25]; call r8; add rsp, [rip + 15]; ret. The size of the frame is data.
    uint64_t *code = memcpy(map(PAGE), "\x48\x2b\x25\x19\0\0\0\x41\xff\xd0\x48\x03\x25\x0f\0\0\0\xc3", 18);
    code[4] = 40;
    // A CIE, and an FDE that has cfa = rsp + 48 at the call.
    static uint32_t table[] = {16, 0, 0x78010001, 0x08070c10, 0x190, 24, 24, 0, 0, 18, 0, 0x300e47, 0};
    memcpy(table + 7, &code, 8);
    for (int i = 0; i < 2; i++) {
        if (i) __register_frame(table);
        ((void (*)(volatile struct truth *, int, leaf_fn *, int, enter_fn *))code)(
            &truth, 1, i ? check_both : walk_only, 0, descend);
    }
}
#endif

static void registered_cfi_is_used_before_and_after_libgcc_has_sorted_it(void) {
    enum { COUNT = 200, SIZE = 64 };
    static struct __attribute__((packed, aligned(8))) {
        uint8_t cie[24];
        uint32_t length, back;
        uint64_t start, size;
        uint8_t rows[8];
        uint32_t end;
    } tables[COUNT];
    uint8_t *code = map(COUNT * SIZE);
    for (int i = 0; i < COUNT; i++) {
        uint64_t start = (uintptr_t)code + i * SIZE, size = generate(code + i * SIZE, i % 5, 0);
#ifdef __x86_64__
        tables[i] = (typeof(*tables)){
            {20, [8] = 1, 0, 1, 0x78, 16, 0x0c, 7, 8, 0x90, 1}, 28, 28, start, size, {0x44, 0x0e, 16 + i % 5 * 16}, 0};
#else
        tables[i] = (typeof(*tables)){{20, [8] = 1, 0, 1, 0x78, 30, 0x0c, 31, 0},         28, 28, start, size,
                                      {0x44, 0x0e, 16 + i % 5 * 16, 0x9e, 2 + i % 5 * 2}, 0};
#endif
        __register_frame(&tables[i]);
    }
    for (int i = 0; i < COUNT; i++) {
        void *bases[3];
        registered = code + i * SIZE;
        assert(i < COUNT / 2 || _Unwind_Find_FDE(registered, bases));
        ((enter_fn *)registered)(&truth, 0, check_by_cfi);
        __deregister_frame(&tables[i]);
    }
}
#endif

static const unspool_names *names_at(uint64_t address) {
    unspool_symbolizer *symbolizer;
    const unspool_names *names;
    assert(unspool_symbolizer_new(NULL, &symbolizer) == UNSPOOL_OK &&
           unspool_symbolize_own(symbolizer, address, &names) == UNSPOOL_OK);
    return names;
}

static const char *name_at(uint64_t address) {
    const unspool_names *names = names_at(address);
    return names->functions[names->count - 1].name ?: "";
}

static enter_fn *named;
KEEP static void check_names(void) {
    assert(!strcmp(name_at((uintptr_t)check_names), "check_names") &&
           !strcmp(name_at((uintptr_t)named), "plugin_enter"));
    // Only the file has the name of this static function of the start-up code.
    int has_static_name = 0;
    for (int back = 0; back < 512; back += 4)
        has_static_name |= !strcmp(name_at((uintptr_t)named - back), "frame_dummy");
    assert(has_static_name);
}

static void names_hold_after_a_chdir(void) {
    named = entry_of(load(plugin));
    assert(!chdir("/"));
    check_names();
}

static void names_have_no_version_and_no_made_up_file(void) {
    uint64_t addresses[DEPTH];
    for (int i = unspool_backtrace((void **)addresses, DEPTH); i--;)
        assert(!strchr(name_at(addresses[i] - 1), '@'));
    assert(!strcmp(name_at((uintptr_t)dlsym(load("./versioned.so"), "versioned")), "versioned"));
    assert(!strcmp(names_at(0)->path, "[unknown]"));
}

static const char *name_in_library(void *library) {
    return name_at(((uintptr_t(*)(void))dlsym(library, "address"))());
}

// The two builds differ only in a name.
static void a_library_without_a_build_id_never_gets_the_names_of_another_build(void) {
    assert(!system("cp first.so named.so"));
    void *library = load("./named.so");
    assert(!system("cp other.so new.so && mv new.so named.so") && strcmp(name_in_library(library), "other"));
#ifdef __GLIBC__
    const char *builds[][2] = {{"cp first.so named.so", "first"}, {"cp other.so named.so", "other"}};
    for (int i = 0; i < 2; i++) {
        assert(!dlclose(library) && !system(builds[i][0]));
        assert(!strcmp(name_in_library(library = load("./named.so")), builds[i][1]));
    }
#endif
}

static void *outlive(void *first_thread) {
#ifdef __GLIBC__
    pthread_join(*(pthread_t *)first_thread, NULL);
#else
    // With musl that join does not return in the child of a `fork`.
    (void)first_thread;
#endif
    usleep(50000);
    chain(), check_names(), _exit(0);
}

static void names_hold_once_the_first_thread_has_exited(void) {
    static pthread_t first_thread, second;
    named = entry_of(load(plugin));
    first_thread = pthread_self();
    assert(!chdir("/") && !pthread_create(&second, NULL, outlive, &first_thread));
    pthread_exit(NULL);
}

static void names_come_back_after_a_shortage_of_descriptors(void) {
    named = entry_of(load(plugin));
    assert(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){32, 32}));
    while (dup(0) >= 0) {
    }
    chain(), name_at((uintptr_t)named), name_at((uintptr_t)check_names);
    for (int file = 16; file < 32; file++)
        close(file);
    check_names();
}

static void walk_after_truncation(void) {
    uint64_t addresses[DEPTH];
    assert(!truncate("./copy.so", 0));
    name_at((uintptr_t)named);
    _exit(unspool_backtrace((void **)addresses, DEPTH) < 1);
}

static void a_truncated_library_faults_neither_a_walk_nor_a_name(void) {
    char command[256];
    snprintf(command, sizeof command, "cp %s copy.so", other_plugin);
    assert(!system(command));
    named = entry_of(load("./copy.so"));
    check_names();
    named(&truth, 2, walk_after_truncation);
}

static void truncate_between_walks(void) {
    uint64_t addresses[DEPTH];
    check_both();
    assert(!truncate("./copy.so", 0));
    _exit(unspool_backtrace((void **)addresses, DEPTH) < 1);
}

static void a_library_may_be_truncated_when_its_rules_are_cached(void) {
    for (int i = 0; i < 2; i++) {
        char command[256];
        snprintf(command, sizeof command, "cp %s copy.so", i ? plugin : other_plugin);
        assert(!system(command));
        pid_t child = fork();
        if (!child) entry_of(load("./copy.so"))(&truth, 2, truncate_between_walks);
        expect_success(child, command);
    }
}

static void walk_with_each_page_protected(void) {
    uint64_t addresses[DEPTH];
    Dl_info library;
    assert(dladdr(named, &library));
    // First the frame's code, and then the headers once rules are cached.
    char *pages[] = {(char *)((uintptr_t)named & -getpagesize()), library.dli_fbase};
    for (int i = 0; i < 2; i++) {
        assert(!mprotect(pages[i], 1, PROT_NONE) && unspool_backtrace((void **)addresses, DEPTH) >= 1);
        assert(!mprotect(pages[i], 1, PROT_READ | PROT_EXEC));
        check_both();
    }
}

static void a_library_may_protect_its_code_or_its_headers(void) {
    (named = entry_of(load(plugin)))(&truth, 2, walk_with_each_page_protected);
}

static void threads_and_fibers_have_whole_stacks(void) {
    chain(), run_thread(chain_in_thread, NULL, 0), on_fiber(chain);
}

int main(int count, char **words) {
    assert(count == 3);
    plugin = words[1], other_plugin = words[2], is_emulated = getenv("QEMU_LD_PREFIX") != NULL;
    CASE(threads_and_fibers_have_whole_stacks);
    CASE(errno_is_kept);
    CASE(no_memory_can_be_mapped);
    CASE(only_four_system_calls_are_made);
    CASE(stacks_are_whole_where_rt_sigprocmask_is_refused);
    CASE(nothing_is_written_below_a_stack_with_no_guard);
    CASE(a_stack_that_has_overflowed_is_read_above_its_guard);
    CASE(code_is_crossed_wherever_it_is_mapped);
    CASE(code_that_is_rewritten_gets_its_new_rule);
    CASE(a_stack_that_ends_in_data_has_no_frame_there);
#ifdef __x86_64__
    CASE(embedded_generated_code_is_crossed);
    CASE(interrupted_code_that_is_rewritten_gets_its_new_rule);
    CASE(an_interpreter_gives_its_caller_the_sp_that_it_kept);
#endif
#ifdef __GLIBC__
    CASE(a_library_in_another_namespace_is_crossed);
    CASE(cfi_that_another_thread_unmaps_causes_no_fault);
    CASE(code_under_a_protection_key_is_crossed_in_a_handler);
    CASE(registered_cfi_is_used_before_and_after_libgcc_has_sorted_it);
#ifdef __x86_64__
    CASE(cfi_is_used_that_was_registered_after_a_walk);
#endif
#endif
    CASE(names_hold_after_a_chdir);
    CASE(names_have_no_version_and_no_made_up_file);
    CASE(a_library_without_a_build_id_never_gets_the_names_of_another_build);
    CASE(names_hold_once_the_first_thread_has_exited);
    CASE(names_come_back_after_a_shortage_of_descriptors);
    // QEMU itself faults when a system call is given such a page.
    if (!is_emulated) CASE(a_truncated_library_faults_neither_a_walk_nor_a_name);
    if (!is_emulated) CASE(a_library_may_be_truncated_when_its_rules_are_cached);
    CASE(a_library_may_protect_its_code_or_its_headers);
    puts("done");
}
