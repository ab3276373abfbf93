/* unspool: turns a register dump and a stack snapshot into the call chain that was really there.
 *
 * Errors    A function that can fail returns an unspool_status, and unspool_last_error() says more.
 * Pointers  None may be NULL unless it says so. Nothing that you pass is used after the call.
 * Handles   Free each with its own function, which accepts NULL, in any order. Threads may share a
 *           handle that they pass as const; any other use needs the handle to itself.
 * Structs   Zero one that begins with `size`, and set that to its sizeof. Later versions add fields
 *           at the end, and zero always means the default.
 * Enums     Later versions add values, so give each switch a default. Any status but UNSPOOL_OK
 *           is a failure.
 * Addresses Each is a runtime address, unless it is called a module address (the linker's) or a
 *           file offset.
 */

#ifndef UNSPOOL_H
#define UNSPOOL_H

/* Generated from the Rust source. To update it: UPDATE_HEADER=1 cargo test -p unspool-capi */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The DWARF number of the frame pointer of x86-64.
#define UNSPOOL_X86_64_RBP 6

// The DWARF number of the frame pointer of x86.
#define UNSPOOL_X86_EBP 5

// The DWARF number of the frame pointer of aarch64.
#define UNSPOOL_AARCH64_FP 29

// The DWARF number of the link register of aarch64.
#define UNSPOOL_AARCH64_LR 30

// The DWARF number of the frame pointer of Thumb code.
#define UNSPOOL_ARM_R7 7

// The DWARF number of the frame pointer of Arm code.
#define UNSPOOL_ARM_R11 11

// The DWARF number of the link register of 32-bit Arm.
#define UNSPOOL_ARM_LR 14

// The DWARF number of the frame pointer of RISC-V.
#define UNSPOOL_RISCV64_FP 8

// The DWARF number of the link register of RISC-V.
#define UNSPOOL_RISCV64_RA 1

// How a call went.
typedef enum unspool_status {
  // It did what it says.
  UNSPOOL_OK = 0,
  // A pointer is NULL, a number is out of range, or a struct has the wrong `size`.
  UNSPOOL_ERROR_ARGUMENT = 1,
  // A file could not be read.
  UNSPOOL_ERROR_IO = 2,
  // A file or a record is damaged, or of another kind.
  UNSPOOL_ERROR_FORMAT = 3,
  // This version cannot do that, or not on this machine.
  UNSPOOL_ERROR_UNSUPPORTED = 4,
  // A bug in the library. Do nothing with the handles of this call but free them.
  UNSPOOL_ERROR_INTERNAL = 5,
  // The process may not be traced.
  UNSPOOL_ERROR_PERMISSION = 6,
  // There is no memory for this thread's backtrace.
  UNSPOOL_ERROR_UNAVAILABLE = 7,
  // Never returned. It keeps the type 32 bits wide, with room for later errors.
  UNSPOOL_ERROR_RESERVED = 2147483647,
} unspool_status;

// What an unwinder is to do at the addresses of a row.
typedef enum unspool_action {
  // Only `unspool_unwind` can go on from here. Treat a value that you do not know likewise.
  UNSPOOL_ACTION_FULL_WALK = 0,
  // Go to the caller that the row's formulas give.
  UNSPOOL_ACTION_STEP = 1,
  // Stop, for the reason in the row's `end`.
  UNSPOOL_ACTION_END = 2,
} unspool_action;

// An architecture that can be unwound, from any host.
typedef enum unspool_arch {
  // x86-64.
  UNSPOOL_ARCH_X86_64 = 1,
  // 32-bit x86.
  UNSPOOL_ARCH_X86 = 2,
  // 64-bit Arm.
  UNSPOOL_ARCH_AARCH64 = 3,
  // 32-bit Arm and Thumb.
  UNSPOOL_ARCH_ARM = 4,
  // 64-bit RISC-V.
  UNSPOOL_ARCH_RISCV64 = 5,
} unspool_arch;

// What a formula starts from.
typedef enum unspool_base {
  // Nothing: the value is lost.
  UNSPOOL_BASE_NONE = 0,
  // The value of the row's `cfa`.
  UNSPOOL_BASE_CFA = 1,
  // A register, as it is in the frame being left.
  UNSPOOL_BASE_REGISTER = 2,
} unspool_base;

// Why a walk stopped.
typedef enum unspool_end {
  // One that this header does not know.
  UNSPOOL_END_OTHER = 0,
  // The stack is complete.
  UNSPOOL_END_ROOT = 1,
  // The next frame lies beyond the copied bytes.
  UNSPOOL_END_SNAPSHOT_EXHAUSTED = 2,
  // The next frame is on another stack.
  UNSPOOL_END_STACK_SWITCH = 3,
  // Nothing leads to the caller for certain.
  UNSPOOL_END_NO_UNWIND_INFO = 4,
  // The CFI is damaged or its result impossible.
  UNSPOOL_END_BAD_UNWIND_INFO = 5,
  // The last frame's binary could not be used.
  UNSPOOL_END_MODULE_MISSING = 6,
  // The pc, or the next return address, is not in executable memory.
  UNSPOOL_END_UNMAPPED = 7,
  // The rule needs a register whose value is not known.
  UNSPOOL_END_REGISTER_MISSING = 8,
  // The next frame would not lie above the last.
  UNSPOOL_END_NO_PROGRESS = 9,
  // There are more frames than `max_depth`, or than the trace has room for.
  UNSPOOL_END_DEPTH_LIMIT = 10,
  // The sample has no user stack to walk.
  UNSPOOL_END_NO_USER_STACK = 11,
} unspool_end;

// How a frame was found.
typedef enum unspool_method {
  // One that this header does not know.
  UNSPOOL_METHOD_OTHER = 0,
  // It is the pc of the registers.
  UNSPOOL_METHOD_SAMPLED = 1,
  // From its callee's unwind tables. Exact.
  UNSPOOL_METHOD_CFI = 2,
  // From the registers that the kernel saved for a signal. Exact.
  UNSPOOL_METHOD_SIGNAL = 3,
  // From its callee's machine code. Exact.
  UNSPOOL_METHOD_CODE = 4,
  // From its callee's frame pointer. A frame that keeps none may have been skipped.
  UNSPOOL_METHOD_FRAME_POINTER = 5,
  // From a chain that the kernel recorded.
  UNSPOOL_METHOD_RECORDED = 6,
  // From another sample of the same thread.
  UNSPOOL_METHOD_STITCHED = 7,
  // A Python function. Its address is no code's, and is only for naming it.
  UNSPOOL_METHOD_INTERPRETED = 8,
} unspool_method;

// A set of binaries, each of which is opened once for all who share the set, on any thread.
typedef struct unspool_binaries unspool_binaries;

// One binary's unwind data and code, with no load address. Make one for each binary and map it in
// every address space: what a walk learns about it then serves them all.
typedef struct unspool_module unspool_module;

// Follows processes and their mappings through perf's records, finds their binaries, and unwinds
// their samples.
typedef struct unspool_session unspool_session;

// The executable memory of one process.
typedef struct unspool_space unspool_space;

// Turns addresses into names, and keeps a bounded number of tables to do so. Keep one for each
// thread that names.
typedef struct unspool_symbolizer unspool_symbolizer;

// The rows of a module that have not been read yet.
typedef struct unspool_table unspool_table;

// The caches and buffers of a walk. Keep one for each thread that unwinds, for all processes.
typedef struct unspool_unwinder unspool_unwinder;

// A thread's registers at one instant. It may be copied, and needs no freeing.
typedef struct unspool_registers {
  uint64_t opaque[80];
} unspool_registers;

// One frame of a stack, with its registers. To start, fill in `registers`. To cross a frame in your
// own way, as an interpreter's, fill them in again and set `is_return_address`.
typedef struct unspool_cursor {
  // `sizeof(unspool_cursor)`.
  size_t size;
  // The frame's registers. In one that is making a call, they are those that a callee preserves.
  struct unspool_registers registers;
  // Whether the frame is making a call: its pc is the return address, and its sp as it will be
  // after the return.
  bool is_return_address;
  // The `unspool_method` by which the last step found the frame.
  uint8_t method;
  // Zero if the last step moved. Else the `unspool_end` that says why it could not.
  uint32_t end;
  // The address that `end` concerns.
  uint64_t end_address;
  // The pc or return address of the frame that the last step found.
  uint64_t address;
  // Its stack pointer.
  uint64_t stack_pointer;
} unspool_cursor;

// All the memory of a stopped thread's process. Unlike a copy of one stack, it lets a walk follow a
// signal frame or a goroutine to another.
typedef struct unspool_memory {
  // `sizeof(unspool_memory)`.
  size_t size;
  // Fills `buffer` with `length` bytes from `address`. It returns false unless it could read them all.
  bool (*read)(void *context, uint64_t address, void *buffer, size_t length);
  // Passed to `read`. It may be NULL.
  void *context;
} unspool_memory;

// Settings. Wherever they are taken, NULL gives the defaults.
typedef struct unspool_options {
  // `sizeof(unspool_options)`.
  size_t size;
  // The most frames that a walk gives.
  size_t max_depth;
  // For a session whose records come from another machine, that machine's `unspool_arch`.
  uint32_t arch;
  // Never follow a frame pointer, so that every frame is exact.
  bool no_frame_pointers;
  // Never work out a rule from the machine code.
  bool no_code_analysis;
  // Copy files into memory. If they are mapped, a handler for SIGBUS guards against their truncation.
  bool copy_files;
  // perf's build-id cache, in place of `~/.debug`.
  const char *buildid_dir;
  // A copy of the recorded machine's root.
  const char *symfs;
  // A folder of binaries, which are found by build id, else by name.
  const char *binaries;
  // A folder of separate debug files.
  const char *debug_dir;
  // Binaries to share with other sessions and address spaces. They are looked for as their own
  // options said, whatever the fields above say.
  const struct unspool_binaries *shared;
  // For a symbolizer: leave out inlined calls and lines, which are slow to read.
  bool no_source;
  // For a symbolizer: give C++ and Rust names as they are stored.
  bool no_demangle;
  // About how many bytes an unwinder's caches take, in place of 512 KiB. It changes no trace.
  size_t cache_size;
} unspool_options;

// Some bytes of a module.
typedef struct unspool_section {
  // The address that the linker gave the first byte.
  uint64_t module_address;
  // The bytes.
  const void *data;
  // How many. Zero if the module has no such section.
  size_t length;
} unspool_section;

// The parts of a module that has no file. Each is optional.
typedef struct unspool_sections {
  // `sizeof(unspool_sections)`.
  size_t size;
  // An `unspool_arch`.
  uint32_t arch;
  // The module address at which a process starts, for a program or a dynamic loader.
  uint64_t entry_point;
  // The machine code.
  struct unspool_section code;
  // `.eh_frame`.
  struct unspool_section eh_frame;
  // `.eh_frame_hdr`.
  struct unspool_section eh_frame_hdr;
  // `.debug_frame`, decompressed. Its address is not used.
  struct unspool_section debug_frame;
  // `.ARM.exidx`.
  struct unspool_section arm_exidx;
  // `.ARM.extab`.
  struct unspool_section arm_extab;
} unspool_sections;

// A call chain, from the sampled frame outwards. You give the arrays that you want, each with room
// for `capacity` frames, and leave the others NULL. A walk sets the last three fields.
typedef struct unspool_trace {
  // `sizeof(unspool_trace)`.
  size_t size;
  // How many frames each array has room for.
  size_t capacity;
  // Each frame's pc or return address.
  uint64_t *addresses;
  // The addresses to find names and lines by: a pc as it is, a return address minus one.
  uint64_t *lookup_addresses;
  // Each frame's stack pointer, or zero if it is unknown.
  uint64_t *stack_pointers;
  // Each frame's `unspool_method`.
  uint8_t *methods;
  // How many frames were stored.
  size_t count;
  // An `unspool_end`.
  uint32_t end;
  // The address that `end` concerns.
  uint64_t end_address;
} unspool_trace;

// One function at an address. Its text is UTF-8 from a file, and may hold control characters.
typedef struct unspool_function {
  // Its name, or NULL.
  const char *name;
  // The path of its source file, or NULL.
  const char *file;
  // The line that it had reached, or zero.
  uint32_t line;
} unspool_function;

// What is at an address. It is valid until the next call on the symbolizer.
typedef struct unspool_names {
  // The library's `sizeof(unspool_names)`, which tells what fields it has.
  size_t size;
  // Those that were inlined there, innermost first, and then the one whose code it is.
  const struct unspool_function *functions;
  // How many: at least one.
  size_t count;
  // How far into that last function's symbol the address lies.
  uint64_t symbol_offset;
  // The binary's path, or a name such as `[kernel.kallsyms]` or `[unknown]`.
  const char *path;
  // The offset in that file. Elsewhere, mostly the runtime address.
  uint64_t file_offset;
} unspool_names;

// A sample, which is valid during the callback that is given it.
typedef struct unspool_sample {
  // The library's `sizeof(unspool_sample)`, which tells what fields it has.
  size_t size;
  // For `unspool_sample_locate`.
  const void *internal;
  // The process.
  int32_t pid;
  // The thread.
  int32_t tid;
  // The CPU, or -1 if it was not recorded.
  int32_t cpu;
  // Whether records were lost before it, so that its mappings may be stale.
  bool after_loss;
  // The time in nanoseconds, or zero if it was not recorded.
  uint64_t time;
  // How many events it stands for.
  uint64_t period;
  // Its event, counted from zero in the order in which they were added.
  size_t event;
  // The thread's name. It does not end in a NUL.
  const char *comm;
  // The length of the name.
  size_t comm_length;
  // How many of its frames, from the first, are the kernel's.
  size_t kernel_frames;
  // Your trace, filled with its frames.
  const struct unspool_trace *trace;
} unspool_sample;

// Takes one sample. It must not use the session, throw, or leave by `longjmp`.
typedef void (*unspool_sample_callback)(const struct unspool_sample *sample, void *context);

// What is mapped at an address. The pointers are valid as long as the sample.
typedef struct unspool_location {
  // `sizeof(unspool_location)`.
  size_t size;
  // The binary's path, or a name such as `[kernel.kallsyms]`. It does not end in a NUL.
  const char *path;
  // The length of the path.
  size_t path_length;
  // The offset in that file, kernel module or kernel symbol. Elsewhere, the runtime address.
  uint64_t file_offset;
  // The binary's build id.
  const uint8_t *build_id;
  // The length of the build id, or zero if it is unknown.
  size_t build_id_length;
} unspool_location;

// A thread of another process, which is valid during the callback that is given it.
typedef struct unspool_thread {
  // The library's `sizeof(unspool_thread)`, which tells what fields it has.
  size_t size;
  // The thread's id.
  uint32_t tid;
  // Its name. It does not end in a NUL.
  const char *comm;
  // The length of the name.
  size_t comm_length;
  // Your trace, filled with its frames.
  const struct unspool_trace *trace;
  // What the process had mapped, for `unspool_symbolize`.
  const struct unspool_space *space;
} unspool_thread;

// Takes one thread. It must not throw, or leave by `longjmp`.
typedef void (*unspool_thread_callback)(const struct unspool_thread *thread, void *context);

// `base + offset` or, if it is loaded, `*(base + offset) + addend`.
typedef struct unspool_formula {
  // An `unspool_base`.
  uint8_t base;
  // Whether a word is read.
  bool is_loaded;
  // The DWARF number of the register, if that is the base.
  uint16_t number;
  // What is added to the base.
  int32_t offset;
  // What is added to the word that was read.
  int32_t addend;
} unspool_formula;

// What holds over a range of module addresses. Look a sampled pc up as it is, and a return address
// minus one.
typedef struct unspool_row {
  // The first module address.
  uint64_t start;
  // The module address after the last.
  uint64_t limit;
  // The caller's sp.
  struct unspool_formula cfa;
  // The caller's pc. It may have a signature on aarch64, and the Thumb bit on ARM.
  struct unspool_formula return_address;
  // The caller's frame pointer.
  struct unspool_formula frame_pointer;
  // An `unspool_action`.
  uint8_t action;
  // An `unspool_end`, if the action is to stop.
  uint8_t end;
  // The `unspool_method` that the row rests on. Zero if there is none.
  uint8_t method;
  // The DWARF number of the register that counts as the frame pointer, if the action is to step.
  uint8_t frame_pointer_number;
} unspool_row;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Moves a cursor to its caller, or sets its `end`. The other arguments are as for `unspool_unwind`,
// and it is as safe in a signal handler. Limit the number of steps: a damaged stack can lead in a
// circle through a signal frame.
enum unspool_status unspool_step(struct unspool_unwinder *unwinder,
                                 const struct unspool_space *space,
                                 struct unspool_cursor *cursor,
                                 uint64_t stack_address,
                                 const void *stack,
                                 size_t stack_size);

// As `unspool_step`, but reads the stack through a callback.
enum unspool_status unspool_step_memory(struct unspool_unwinder *unwinder,
                                        const struct unspool_space *space,
                                        struct unspool_cursor *cursor,
                                        const struct unspool_memory *memory);

// Stores the register with this DWARF number in `value`. It is false if that is not known.
bool unspool_registers_get(const struct unspool_registers *registers,
                           uint16_t number,
                           uint64_t *value);

// The message of this thread's last failed call. It is valid until the next one fails.
const char *unspool_last_error(void);

// Loads an ELF file, with its separate debug file if one is found.
enum unspool_status unspool_module_open(const char *path,
                                        const struct unspool_options *options,
                                        struct unspool_module **out);

// Copies the binary whose ELF header a process has loaded at `address`, for when its file is
// deleted, out of reach or inside an archive. File offsets count from that header. It has the
// exported names, and the others if a debug file with its build id is found.
enum unspool_status unspool_module_read(const struct unspool_memory *memory,
                                        uint64_t address,
                                        const struct unspool_options *options,
                                        struct unspool_module **out);

// Makes a module of a copy of these sections. To map it, give the module address of its first
// mapped byte as the file offset.
enum unspool_status unspool_module_new(const struct unspool_sections *sections,
                                       struct unspool_module **out);

// Frees a module. The address spaces that map it keep it for as long as they need it.
void unspool_module_free(struct unspool_module *module);

// Makes an empty set, for `shared` in other options.
enum unspool_status unspool_binaries_new(const struct unspool_options *options,
                                         struct unspool_binaries **out);

// Frees a set of binaries. Those who share it keep it for as long as they need it.
void unspool_binaries_free(struct unspool_binaries *binaries);

// As glibc's `backtrace`: stores up to `size` return addresses, from the one into the caller
// outwards, and returns how many. It needs no set-up, and serves on any thread and stack, in a
// `malloc` hook, in a signal handler and in the child of a `fork`. It never calls `malloc`, waits,
// opens a file or changes `errno`, and needs 2 KiB of stack. All that holds for the next three too.
// These five functions and `unspool_symbolize_own` are for Linux on x86-64 and aarch64.
int unspool_backtrace(void **buffer, int size);

// As `unspool_backtrace`, with each frame's method and the reason why the chain ends. It gives
// `UNSPOOL_ERROR_UNAVAILABLE` if 1,024 walks are running, or no memory can be mapped for one more.
enum unspool_status unspool_trace_here(struct unspool_trace *trace);

// As `unspool_trace_here`, for the stack that a signal interrupted. `context` is the third argument
// of an `SA_SIGINFO` handler.
enum unspool_status unspool_trace_interrupted(const void *context, struct unspool_trace *trace);

// The start of the function that holds an address of one of this thread's frames, or 0 if it has no
// CFI. For a return address, pass one less.
uint64_t unspool_function_start(uint64_t address);

// Takes note of the libraries that are loaded, where the C library has no `_dl_find_object`: musl,
// and glibc before 2.35. Elsewhere it does nothing. A portable program calls it after each `dlopen`,
// outside any signal handler. A library that was loaded since is crossed by its code, not its CFI.
void unspool_prepare(void);

// Names an address in what this process has loaded now, with inlined calls and lines whatever the
// symbolizer's options. For a return address, pass one less. It allocates, locks and opens files.
enum unspool_status unspool_symbolize_own(struct unspool_symbolizer *symbolizer,
                                          uint64_t address,
                                          const struct unspool_names **names);

// Makes a session for records from the running kernel, unless `options->arch` names another machine.
enum unspool_status unspool_session_new(const struct unspool_options *options,
                                        struct unspool_session **out);

// Adds an event by its `struct perf_event_attr`. With more than one event, give the ids that
// `PERF_EVENT_IOC_ID` returns for each of its descriptors.
enum unspool_status unspool_session_add_event(struct unspool_session *session,
                                              const void *attr,
                                              size_t attr_size,
                                              const uint64_t *ids,
                                              size_t id_count);

// Adds a process that was already running, by the text of its `/proc/PID/maps`.
enum unspool_status unspool_session_add_process(struct unspool_session *session,
                                                int32_t pid,
                                                const char *maps,
                                                size_t maps_length);

// Names a thread that was already running, by its `/proc/PID/task/TID/comm`. A process is freed
// when the last thread that the session knows of exits, so add them all.
enum unspool_status unspool_session_add_thread(struct unspool_session *session,
                                               int32_t pid,
                                               int32_t tid,
                                               const char *comm,
                                               size_t comm_length);

// Stores the time of a record, by which those of several ring buffers are put in order. It is
// zero for a record that has none, which should be fed at once.
enum unspool_status unspool_session_time_of(const struct unspool_session *session,
                                            const void *record,
                                            size_t record_size,
                                            uint64_t *time);

// Takes one record, header included, in time order. For each sample that it completes, fills
// `trace` and calls `callback`. The session stays usable after a damaged record.
enum unspool_status unspool_session_feed(struct unspool_session *session,
                                         const void *record,
                                         size_t record_size,
                                         struct unspool_trace *trace,
                                         unspool_sample_callback callback,
                                         void *context);

// After the last record, gives the samples that still wait for a deferred callchain.
enum unspool_status unspool_session_finish(struct unspool_session *session,
                                           struct unspool_trace *trace,
                                           unspool_sample_callback callback,
                                           void *context);

// Tells what the sample's process had mapped at a runtime address, so that you can name it.
enum unspool_status unspool_sample_locate(const struct unspool_sample *sample,
                                          uint64_t address,
                                          struct unspool_location *location);

// Stores in `text` the binaries that could not be used since the last call, with each place tried
// and why it was refused, and those that were found damaged or changed. The text may be empty, and
// is valid until the next call on the session.
enum unspool_status unspool_session_problems(struct unspool_session *session, const char **text);

// Frees a session.
void unspool_session_free(struct unspool_session *session);

// Stops each thread of another process for as long as it takes to copy its stack. When all run
// again, fills `trace` and calls `callback` for each. The process runs on whatever happens, even if
// this one is killed. For Linux.
enum unspool_status unspool_process_stacks(uint32_t pid,
                                           const struct unspool_options *options,
                                           struct unspool_trace *trace,
                                           unspool_thread_callback callback,
                                           void *context);

// Fills in registers. For each bit N that is set in `known`, `values[N]` is the register whose
// DWARF number is N; the array reaches to the highest such bit. Give all that you have, and at
// least the frame pointer and any link register. On aarch64, `pointer_auth_mask` names the bits of
// a return address that hold its signature; zero is a safe default. Safe in a signal handler.
enum unspool_status unspool_registers_init(struct unspool_registers *out,
                                           uint32_t arch,
                                           uint64_t pc,
                                           uint64_t sp,
                                           const uint64_t *values,
                                           uint64_t known,
                                           uint64_t pointer_auth_mask);

// Fills in registers from a `ucontext_t` of this process, such as the third argument of an
// `SA_SIGINFO` handler, and stores their stack pointer in `sp`. Safe in a signal handler.
enum unspool_status unspool_registers_of_context(struct unspool_registers *out,
                                                 const void *context,
                                                 uint64_t *sp);

// Makes a cheap copy of `parent`, as a fork does, or an empty address space if that is NULL.
enum unspool_status unspool_space_new(const struct unspool_space *parent,
                                      struct unspool_space **out);

// Makes the address space of a running process, which may be this one, and loads its modules. A
// walk ends with `UNSPOOL_END_MODULE_MISSING` in one that cannot be read.
enum unspool_status unspool_space_of_process(uint32_t pid,
                                             const struct unspool_options *options,
                                             struct unspool_space **out);

// The same from a saved copy of `/proc/PID/maps`.
enum unspool_status unspool_space_of_maps(const char *maps,
                                          size_t maps_length,
                                          const struct unspool_options *options,
                                          struct unspool_space **out);

// Maps a module's code, from `file_offset` on, at the runtime addresses from `start` up to `end`,
// in place of what was there. A NULL module stands for generated code, which only frame pointers
// lead through.
enum unspool_status unspool_space_map(struct unspool_space *space,
                                      uint64_t start,
                                      uint64_t end,
                                      uint64_t file_offset,
                                      const struct unspool_module *module);

// Adds the functions that a stopped process has registered with GDB's JIT interface, with their
// code, CFI and names. `arch` is an `unspool_arch`. `descriptor` is the runtime address of
// `__jit_debug_descriptor`, or 0 to look for that symbol in the mapped binaries. `count`, which may
// be NULL, gets the number of functions. A list that is damaged gives what can be read.
enum unspool_status unspool_space_read_jit(struct unspool_space *space,
                                           uint32_t arch,
                                           const struct unspool_memory *memory,
                                           uint64_t descriptor,
                                           size_t *count);

// Forgets what was mapped from `start` up to `end`. Call it too for memory that is mapped as data.
enum unspool_status unspool_space_unmap(struct unspool_space *space, uint64_t start, uint64_t end);

// Frees an address space.
void unspool_space_free(struct unspool_space *space);

// Makes a symbolizer.
enum unspool_status unspool_symbolizer_new(const struct unspool_options *options,
                                           struct unspool_symbolizer **out);

// Names a runtime address of an address space. For a frame, pass its lookup address. Generated
// code is named by `perf-PID.map`, if the space was made from a running process.
enum unspool_status unspool_symbolize(struct unspool_symbolizer *symbolizer,
                                      const struct unspool_space *space,
                                      uint64_t address,
                                      const struct unspool_names **names);

// Names a sample's frame, counted from zero, whether it is in a binary, the kernel or generated code.
enum unspool_status unspool_symbolize_frame(struct unspool_symbolizer *symbolizer,
                                            const struct unspool_sample *sample,
                                            size_t index,
                                            const struct unspool_names **names);

// Names a runtime address of the running kernel.
enum unspool_status unspool_symbolize_kernel(struct unspool_symbolizer *symbolizer,
                                             uint64_t address,
                                             const struct unspool_names **names);

// Stores in `text` a line for each table of names or debug file that could not be had since the last
// call. The text may be empty, and is valid until the next call on the symbolizer.
enum unspool_status unspool_symbolizer_problems(struct unspool_symbolizer *symbolizer,
                                                const char **text);

// Frees a symbolizer.
void unspool_symbolizer_free(struct unspool_symbolizer *symbolizer);

// Starts on the table of a module: its rows by rising address, with equal neighbours merged. Code
// without CFI has rows too. The module may be freed first.
enum unspool_status unspool_table_new(const struct unspool_module *module,
                                      const struct unspool_options *options,
                                      struct unspool_table **out);

// Says whether to check CFI against the code, and replace the rows that are false, as is done by
// default. It holds for the rows not yet worked out.
enum unspool_status unspool_table_verify(struct unspool_table *table, bool on);

// Has the table give the rows of the CFI alone, as they are written. It reads no code, and is many
// times as quick. Code without CFI is then in no row, and false rows stay.
enum unspool_status unspool_table_cfi_only(struct unspool_table *table);

// Works out the next rows, up to `capacity`, and stores how many in `count`. That is less than
// `capacity` only at the end of the table. `row_size` is `sizeof(unspool_row)`.
enum unspool_status unspool_table_read(struct unspool_table *table,
                                       struct unspool_row *rows,
                                       size_t row_size,
                                       size_t capacity,
                                       size_t *count);

// Frees a table.
void unspool_table_free(struct unspool_table *table);

// The name of an `unspool_end`, such as "snapshot_exhausted".
const char *unspool_end_name(uint32_t end);

// The name of an `unspool_method`, such as "frame_pointer".
const char *unspool_method_name(uint32_t method);

// Makes an unwinder.
enum unspool_status unspool_unwinder_new(const struct unspool_options *options,
                                         struct unspool_unwinder **out);

// Frees an unwinder.
void unspool_unwinder_free(struct unspool_unwinder *unwinder);

// Starts loading into the processor's cache the parts of a stack that its walk is likely to read.
// A profiler that has a queue of samples gains by calling this for the next one before it unwinds
// the current.
enum unspool_status unspool_prefetch(struct unspool_unwinder *unwinder,
                                     uint64_t stack_address,
                                     const void *stack,
                                     size_t stack_size);

// Walks the stack whose `stack_size` bytes were copied from `stack_address`, usually the stack
// pointer. It fails only on a wrong argument: a walk that stops early says why in `trace->end`.
// It takes no lock and allocates nothing, so it is safe in a signal handler.
enum unspool_status unspool_unwind(struct unspool_unwinder *unwinder,
                                   const struct unspool_space *space,
                                   const struct unspool_registers *registers,
                                   uint64_t stack_address,
                                   const void *stack,
                                   size_t stack_size,
                                   struct unspool_trace *trace);

// As `unspool_unwind`, but reads the stack through a callback. It is slower, and as safe in a
// signal handler as that callback is.
enum unspool_status unspool_unwind_memory(struct unspool_unwinder *unwinder,
                                          const struct unspool_space *space,
                                          const struct unspool_registers *registers,
                                          const struct unspool_memory *memory,
                                          struct unspool_trace *trace);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* UNSPOOL_H */
