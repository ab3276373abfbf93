// Names its own `main`, and prints what the symbolizer has to say on each of two calls.
#include <assert.h>
#include <stdio.h>
#include <unistd.h>

#include <unspool.h>

int main(void) {
    unspool_space *space;
    unspool_symbolizer *symbolizer;
    assert(unspool_space_of_process(getpid(), NULL, &space) == UNSPOOL_OK);
    assert(unspool_symbolizer_new(NULL, &symbolizer) == UNSPOOL_OK);
    for (int call = 0; call < 2; call++) {
        const unspool_names *names;
        const char *problems;
        assert(unspool_symbolize(symbolizer, space, (uintptr_t)main + call, &names) == UNSPOOL_OK);
        assert(unspool_symbolizer_problems(symbolizer, &problems) == UNSPOOL_OK);
        printf("%s--\n", problems);
    }
}
