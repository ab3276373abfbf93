// A goroutine that spends its time reading the clock, which it does on its thread's stack.
package main

import "time"

//go:noinline
func poll() {
	for start := time.Now(); time.Now().Sub(start)+time.Since(start) < 600*time.Millisecond; {
	}
}

func main() { poll() }
