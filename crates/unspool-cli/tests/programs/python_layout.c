// Prints unspool-python's `Layout` as the headers of one CPython have it.
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#include <stddef.h>
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#elif PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif

#define PRINT(name, value) printf(#name ": %zu\n", (size_t)(value))
#define FIELD(name, type, field) PRINT(name, offsetof(type, field))

static int kind_shift(void) {
    PyASCIIObject string = {0};
    string.state.kind = 1;
    string.state.compact = string.state.ascii = 1;
    unsigned state;
    memcpy(&state, &string.state, sizeof state);
    return state >> __builtin_ctz(state) == 0x19 ? __builtin_ctz(state) : -1;
}

_Static_assert(offsetof(PyThreadState, prev) == 0 && offsetof(PyThreadState, next) == 8, "thread states");
_Static_assert(offsetof(PyObject, ob_type) == sizeof(PyObject) - 8, "the type");
_Static_assert(offsetof(PyASCIIObject, length) == sizeof(PyObject), "strings");
_Static_assert(offsetof(PyASCIIObject, state) == sizeof(PyObject) + 16, "strings");
_Static_assert(offsetof(PyBytesObject, ob_sval) == sizeof(PyObject) + 16, "bytes");

int main(void) {
    PRINT(minor, PY_MINOR_VERSION);
    FIELD(runtime_interpreters, _PyRuntimeState, interpreters.head);
    FIELD(interpreter_next, PyInterpreterState, next);
    FIELD(thread_id, PyThreadState, thread_id);
    FIELD(code_file, PyCodeObject, co_filename);
    FIELD(code_lines, PyCodeObject, co_linetable);
    FIELD(code_first_line, PyCodeObject, co_firstlineno);
    PRINT(object_size, sizeof(PyObject));
    PRINT(ascii_size, sizeof(PyASCIIObject));
    PRINT(compact_size, sizeof(PyCompactUnicodeObject));
    PRINT(kind_shift, kind_shift());
#if PY_MINOR_VERSION == 10
    _Static_assert(sizeof(PyThreadState) == 280, "the root `CFrame` is known by this");
    _Static_assert(offsetof(PyFrameObject, f_stackdepth) == 80 && offsetof(PyFrameObject, f_gen) == 88, "generators");
    FIELD(interpreter_threads, PyInterpreterState, tstate_head);
    FIELD(thread_frame, PyThreadState, frame);
    FIELD(thread_cframe, PyThreadState, cframe);
    FIELD(cframe_previous, CFrame, previous);
    FIELD(frame_size, PyFrameObject, f_iblock);
    FIELD(frame_previous, PyFrameObject, f_back);
    FIELD(frame_code, PyFrameObject, f_code);
    FIELD(frame_instruction, PyFrameObject, f_lasti);
    FIELD(code_size, PyCodeObject, co_zombieframe);
    FIELD(code_name, PyCodeObject, co_name);
#else
    _Static_assert(FRAME_OWNED_BY_GENERATOR == 1 && FRAME_OWNED_BY_FRAME_OBJECT == 2, "owners");
    FIELD(interpreter_threads, PyInterpreterState, threads.head);
    FIELD(frame_size, _PyInterpreterFrame, localsplus);
    FIELD(frame_previous, _PyInterpreterFrame, previous);
    FIELD(frame_owner, _PyInterpreterFrame, owner);
    FIELD(code_size, PyCodeObject, co_code_adaptive);
    FIELD(code_name, PyCodeObject, co_qualname);
    FIELD(code_first_traceable, PyCodeObject, _co_firsttraceable);
#endif
#if PY_MINOR_VERSION == 11 || PY_MINOR_VERSION == 12
    _Static_assert(offsetof(PyThreadState, datastack_limit) == offsetof(PyThreadState, datastack_top) + 8, "limit");
    FIELD(thread_cframe, PyThreadState, cframe);
    FIELD(thread_stack_top, PyThreadState, datastack_top);
    FIELD(cframe_frame, _PyCFrame, current_frame);
    FIELD(cframe_previous, _PyCFrame, previous);
    FIELD(frame_code, _PyInterpreterFrame, f_code);
    FIELD(frame_instruction, _PyInterpreterFrame, prev_instr);
#elif PY_MINOR_VERSION >= 13
    FIELD(thread_frame, PyThreadState, current_frame);
    FIELD(frame_code, _PyInterpreterFrame, f_executable);
    FIELD(frame_instruction, _PyInterpreterFrame, instr_ptr);
#endif
#if PY_MINOR_VERSION >= 14 && defined(Py_GIL_DISABLED)
    _Static_assert(offsetof(_PyCodeArray, entries) == 8, "copies");
    FIELD(frame_copy, _PyInterpreterFrame, tlbc_index);
    FIELD(code_copies, PyCodeObject, co_tlbc);
#endif
}
