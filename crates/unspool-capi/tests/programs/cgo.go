// Prints the end of a backtrace from C code that a goroutine has called, and each Go function in it.
package main

// #include <unspool.h>
// static uint64_t addresses[64];
// static unspool_trace trace = {.size = sizeof trace, .capacity = 64, .addresses = addresses};
// static unspool_trace *walk(void) { unspool_trace_here(&trace); return &trace; }
import "C"

import (
	"fmt"
	"runtime"
	"unsafe"
)

//go:noinline
func descend(depth int) *C.unspool_trace {
	if depth == 0 {
		return C.walk()
	}
	return descend(depth - 1)
}

func main() {
	for round := 0; round < 2; round++ {
		trace := descend(1)
		fmt.Print(C.GoString(C.unspool_end_name(trace.end)))
		for _, address := range unsafe.Slice(trace.addresses, trace.count) {
			if function := runtime.FuncForPC(uintptr(address) - 1); function != nil {
				fmt.Print(" ", function.Name())
			}
		}
		fmt.Println()
	}
}
