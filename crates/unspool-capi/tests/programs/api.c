// Calls what the example does not, rightly and wrongly. The stacks are x86-64's on any host.
#define _GNU_SOURCE
#include <assert.h>
#include <linux/perf_event.h>
#include <stdio.h>
#include <string.h>

#include <unspool.h>

#define OK(call) assert((call) == UNSPOOL_OK)
#define FAILS(call, status, text) assert((call) == (status) && strstr(unspool_last_error(), (text)))

enum { RBX = 3, RBP = UNSPOOL_X86_64_RBP, SP = 0x7000 };

static uint64_t addresses[4], lookups[4], pointers[4];
static uint8_t methods[4];
static unspool_trace trace = {sizeof trace, 4, addresses, lookups, pointers, methods, 0, 0, 0};

// A CIE (cfa = rsp + 8, return address at cfa - 8); an FDE for 0x100..0x110, where cfa = rbp + 16;
// and one for 0x110..0x120, where the return address is undefined.
static const uint8_t debug_frame[] = {
    14, 0, 0, 0, 0xff, 0xff, 0xff, 0xff, 1, 0, 1, 0x78, 16, 0x0c, 7, 8, 0x90, 1,
    23, 0, 0, 0, 0, 0, 0, 0, 0x00, 1, 0, 0, 0, 0, 0, 0, 0x10, 0, 0, 0, 0, 0, 0, 0, 0x0c, RBP, 16,
    22, 0, 0, 0, 0, 0, 0, 0, 0x10, 1, 0, 0, 0, 0, 0, 0, 0x10, 0, 0, 0, 0, 0, 0, 0, 0x07, 16,
};

static void walk(unspool_unwinder *unwinder, const unspool_space *space, uint64_t known, size_t count, unspool_end end) {
    uint64_t stack[] = {0, 0, 0x5018}, values[] = {[RBP] = SP + 8};
    unspool_registers registers;
    OK(unspool_registers_init(&registers, UNSPOOL_ARCH_X86_64, 0x5004, SP, values, known, 0));
    OK(unspool_prefetch(unwinder, SP, stack, sizeof stack));
    OK(unspool_unwind(unwinder, space, &registers, SP, stack, sizeof stack, &trace));
    assert(trace.count == count && trace.end == end);
}

static void steps_give_the_callers_registers(unspool_unwinder *unwinder, const unspool_space *space) {
    uint64_t stack[] = {0, 0, 0x5018}, values[] = {[0] = 1, [RBX] = 42, [RBP] = SP + 8}, value;
    // The first function ends at 0x5010, so that address is in it only as a return address.
    for (int is_return = 0; is_return < 2; is_return++) {
        unspool_cursor cursor = {.size = sizeof cursor, .is_return_address = is_return};
        OK(unspool_registers_init(&cursor.registers, UNSPOOL_ARCH_X86_64, 0x500f + is_return, SP, values, 1 | 1 << RBX | 1 << RBP, 0));
        OK(unspool_step(unwinder, space, &cursor, SP, stack, sizeof stack));
        assert(!cursor.end && cursor.address == 0x5018 && cursor.stack_pointer == SP + 24);
        assert(cursor.is_return_address && cursor.method == UNSPOOL_METHOD_CFI);
        assert(unspool_registers_get(&cursor.registers, RBX, &value) && value == 42);
        assert(!unspool_registers_get(&cursor.registers, 0, &value));
        OK(unspool_step(unwinder, space, &cursor, SP, stack, sizeof stack));
        assert(cursor.end == UNSPOOL_END_ROOT && cursor.address == 0x5018);
    }
}

static void a_cursor_remembers_a_signal_frame_that_led_to_another_stack(void) {
    // The kernel's trampoline, and a `ret`. The context has rsp and rip in these words.
    static const uint8_t code[16] = {0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05, 0xc3};
    uint64_t stack[128] = {[20] = SP + (1 << 30), [21] = 0x5009};
    unspool_sections sections = {.size = sizeof sections, .arch = UNSPOOL_ARCH_X86_64, .code = {0, code, sizeof code}};
    unspool_cursor cursor = {.size = sizeof cursor};
    unspool_module *module;
    unspool_space *space;
    unspool_unwinder *unwinder;
    OK(unspool_module_new(&sections, &module));
    OK(unspool_space_new(NULL, &space));
    OK(unspool_space_map(space, 0x5000, 0x5010, 0, module));
    OK(unspool_unwinder_new(NULL, &unwinder));
    OK(unspool_registers_init(&cursor.registers, UNSPOOL_ARCH_X86_64, 0x5000, SP, NULL, 0, 0));
    OK(unspool_unwind(unwinder, space, &cursor.registers, SP, stack, sizeof stack, &trace));
    assert(trace.count == 2 && trace.end == UNSPOOL_END_STACK_SWITCH);
    for (int i = 0; i < 2; i++)
        OK(unspool_step(unwinder, space, &cursor, SP, stack, sizeof stack));
    assert(cursor.address == 0x5009 && cursor.end == trace.end && cursor.end_address == trace.end_address);

    OK(unspool_registers_init(&cursor.registers, UNSPOOL_ARCH_X86_64, 0x5009, SP + sizeof stack, NULL, 0, 0));
    OK(unspool_step(unwinder, space, &cursor, SP, stack, sizeof stack));
    assert(cursor.end == UNSPOOL_END_SNAPSHOT_EXHAUSTED);
    unspool_module_free(module), unspool_space_free(space), unspool_unwinder_free(unwinder);
}

static void bare_sections_unwind(void) {
    unspool_sections sections = {.size = sizeof sections, .arch = UNSPOOL_ARCH_X86_64, .debug_frame = {0, debug_frame, sizeof debug_frame}};
    unspool_options shallow = {.size = sizeof shallow, .max_depth = 1};
    unspool_module *module;
    unspool_space *parent, *child;
    unspool_unwinder *unwinder, *limited;
    OK(unspool_module_new(&sections, &module));
    OK(unspool_space_new(NULL, &parent));
    OK(unspool_space_map(parent, 0x5000, 0x5020, 0x100, module));
    unspool_module_free(module);
    OK(unspool_space_new(parent, &child));
    OK(unspool_space_unmap(parent, 0x5000, 0x5010));
    OK(unspool_unwinder_new(NULL, &unwinder));
    OK(unspool_unwinder_new(&shallow, &limited));

    walk(unwinder, child, 1 << RBP, 2, UNSPOOL_END_ROOT);
    assert(addresses[0] == 0x5004 && lookups[0] == 0x5004 && methods[0] == UNSPOOL_METHOD_SAMPLED);
    assert(addresses[1] == 0x5018 && lookups[1] == 0x5017 && methods[1] == UNSPOOL_METHOD_CFI && pointers[1] == SP + 24);
    walk(unwinder, child, 0, 1, UNSPOOL_END_REGISTER_MISSING);
    walk(unwinder, parent, 1 << RBP, 1, UNSPOOL_END_UNMAPPED);
    walk(limited, child, 1 << RBP, 1, UNSPOOL_END_DEPTH_LIMIT);
    trace.capacity = 1, addresses[1] = 0;
    walk(unwinder, child, 1 << RBP, 1, UNSPOOL_END_DEPTH_LIMIT);
    assert(addresses[1] == 0);
    trace.capacity = 4;
    steps_give_the_callers_registers(unwinder, child);

    unspool_registers empty = {{0}};
    FAILS(unspool_unwind(unwinder, child, &empty, SP, NULL, 0, &trace), UNSPOOL_ERROR_ARGUMENT, "not been filled");
    FAILS(unspool_prefetch(NULL, SP, NULL, 0), UNSPOOL_ERROR_ARGUMENT, "`unwinder` is NULL");
    FAILS(unspool_unwind(unwinder, NULL, &empty, SP, NULL, 0, &trace), UNSPOOL_ERROR_ARGUMENT, "`space` is NULL");
    FAILS(unspool_registers_init(&empty, 99, 0, 0, NULL, 0, 0), UNSPOOL_ERROR_UNSUPPORTED, "99");
    unspool_space_free(parent), unspool_space_free(child), unspool_space_free(NULL);
    unspool_unwinder_free(unwinder), unspool_unwinder_free(limited);
}

static void files_open_or_say_why(const char *program) {
    unspool_module *module;
    OK(unspool_module_open(program, NULL, &module));
    unspool_module_free(module);
    FAILS(unspool_module_open("/nonexistent", NULL, &module), UNSPOOL_ERROR_IO, "/nonexistent: not found");
    FAILS(unspool_module_open(__FILE__, NULL, &module), UNSPOOL_ERROR_FORMAT, "not an ELF file");
    assert(module == NULL);
}

static void structs_can_grow(void) {
    struct { unspool_options known; uint64_t later; } options = {{.size = sizeof options}, 0};
    unspool_unwinder *unwinder;
    OK(unspool_unwinder_new(&options.known, &unwinder));
    unspool_unwinder_free(unwinder);
    options.later = 1;
    FAILS(unspool_unwinder_new(&options.known, &unwinder), UNSPOOL_ERROR_UNSUPPORTED, "later version");
    options.known.size = SIZE_MAX;
    FAILS(unspool_unwinder_new(&options.known, &unwinder), UNSPOOL_ERROR_ARGUMENT, "sizeof");
    options.known.size = 0;
    FAILS(unspool_unwinder_new(&options.known, &unwinder), UNSPOOL_ERROR_ARGUMENT, "sizeof");
}

// The options of version 0.1.0, followed by what is not theirs.
static void older_structs_are_accepted(const char *program) {
    struct first {
        size_t size, max_depth;
        uint32_t arch;
        bool no_frame_pointers, no_code_analysis, copy_files;
        const char *buildid_dir, *symfs, *binaries, *debug_dir;
    };
    union { struct first first; unspool_options today; } options;
    memset(&options, 0xff, sizeof options);
    options.first = (struct first){.size = sizeof(struct first)};
    assert(sizeof options.today > sizeof options.first);
    unspool_session *session;
    unspool_module *module;
    OK(unspool_session_new(&options.today, &session));
    OK(unspool_module_open(program, &options.today, &module));
    unspool_session_free(session), unspool_module_free(module);
    options.first.size -= sizeof(void *);
    FAILS(unspool_session_new(&options.today, &session), UNSPOOL_ERROR_ARGUMENT, "sizeof");
}

static void on_sample(const unspool_sample *sample, void *seen) {
    unspool_location location = {.size = sizeof location};
    assert(sample->pid == 1 << 30 && sample->time == 99 && sample->cpu == -1 && sample->kernel_frames == 0);
    assert(sample->comm_length == 6 && !memcmp(sample->comm, "worker", 6));
    assert(sample->trace->count == 1 && sample->trace->end == UNSPOOL_END_MODULE_MISSING);
    OK(unspool_sample_locate(sample, sample->trace->addresses[0], &location));
    assert(location.path_length == 12 && !memcmp(location.path, "/nonexistent", 12) && location.file_offset == 0x3004);
    unspool_symbolizer *symbolizer;
    const unspool_names *names;
    OK(unspool_symbolizer_new(NULL, &symbolizer));
    OK(unspool_symbolize_frame(symbolizer, sample, 0, &names));
    assert(!strcmp(names->path, "/nonexistent") && names->file_offset == 0x3004 && names->count == 1 && !names->functions->name);
    FAILS(unspool_symbolize_frame(symbolizer, sample, 1, &names), UNSPOOL_ERROR_ARGUMENT, "no frame 1");
    unspool_symbolizer_free(symbolizer);
    ++*(int *)seen;
}

// Returns whether the session was the first to look for the binary.
static bool records_give_samples(const unspool_options *options) {
    // The registers are the host's. With one value in them all, any layout has it as the pc.
    struct perf_event_attr attr = {
        .size = sizeof attr,
        .sample_type = PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER,
        .sample_regs_user = 0x1ffffffff,
        .sample_stack_user = 8,
        .sample_id_all = 1,
    };
    struct {
        struct perf_event_header header;
        uint64_t ip;
        uint32_t pid, tid;
        uint64_t time, abi, registers[33], size, stack, used;
    } record = {{PERF_RECORD_SAMPLE, PERF_RECORD_MISC_USER, sizeof record}, 0x5004, 1 << 30, 1 << 30, 99, PERF_SAMPLE_REGS_ABI_64, {0}, 8, 0, 8};
    for (int i = 0; i < 33; i++) record.registers[i] = 0x5004;

    const char *maps = "5000-6000 r-xp 00003000 00:00 0 /nonexistent\n", *problems;
    unspool_session *session;
    int seen = 0;
    OK(unspool_session_new(options, &session));
    OK(unspool_session_add_event(session, &attr, sizeof attr, NULL, 0));
    OK(unspool_session_add_process(session, 1 << 30, maps, strlen(maps)));
    OK(unspool_session_add_thread(session, 1 << 30, 1 << 30, "worker\n", 7));
    assert(unspool_session_feed(session, &record, 20, &trace, on_sample, &seen) == UNSPOOL_ERROR_FORMAT);
    OK(unspool_session_feed(session, &record, sizeof record, &trace, on_sample, &seen));
    OK(unspool_session_finish(session, &trace, on_sample, &seen));
    uint64_t time;
    OK(unspool_session_time_of(session, &record, sizeof record, &time));
    assert(time == 99);
    OK(unspool_session_problems(session, &problems));
    bool has_looked = strstr(problems, "cannot use /nonexistent");
    assert(seen == 1);
    unspool_session_free(session);
    return has_looked;
}

static void sessions_share_binaries(void) {
    unspool_binaries *binaries;
    OK(unspool_binaries_new(NULL, &binaries));
    unspool_options options = {.size = sizeof options, .shared = binaries};
    assert(records_give_samples(&options) && !records_give_samples(&options));
    unspool_binaries_free(binaries);
}

int main(int argc, char **argv) {
    assert(argc == 1);
    bare_sections_unwind();
    a_cursor_remembers_a_signal_frame_that_led_to_another_stack();
    files_open_or_say_why(argv[0]);
    structs_can_grow();
    older_structs_are_accepted(argv[0]);
    assert(records_give_samples(NULL) && records_give_samples(NULL));
    sessions_share_binaries();
    puts("done");
}
