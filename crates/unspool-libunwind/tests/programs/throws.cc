// Throws before `main` and in it, in a program whose `_Unwind_RaiseException` is the real libunwind's.
#define UNW_LOCAL_ONLY
#include <cassert>
#include <cstdio>
#include <cstring>
#include <dlfcn.h>
#include <execinfo.h>
#include <libunwind.h>
#include <string>

__attribute__((noipa)) static int fail(const std::string &text) {
    void *addresses[16];
    assert(backtrace(addresses, 16) == unw_backtrace(addresses, 16));
    throw text + text;
}

static int caught() {
    try {
        return fail("a string that needs its destructor");
    } catch (const std::string &text) {
        return static_cast<int>(text.size());
    }
}

static const char *library_of(const char *symbol) {
    Dl_info info;
    assert(dladdr(dlsym(RTLD_DEFAULT, symbol), &info));
    return std::strrchr(info.dli_fname, '/') + 1;
}

static const int early = caught();

int main() {
    assert(early == 68 && caught() == early);
    std::printf("thrown by %s, walked by %s\n", library_of("_Unwind_RaiseException"), library_of("unw_backtrace"));
}
