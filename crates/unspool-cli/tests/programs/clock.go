// A goroutine that spends its time reading the clock, which it does on its thread's stack.
package main

import "time"

//go:noinline
func poll() {
	for start := time.Now(); time.Now().Sub(start)+time.Since(start) < 500*time.Millisecond; {
	}
}

// The goroutine's saved sp stays far above the one with which it reads the clock.
//
//go:noinline
func nest(depth int) byte {
	var array [1000]byte
	array[depth] = 1
	if depth > 0 {
		return nest(depth-1) + array[depth/2]
	}
	poll()
	return array[0]
}

func main() { nest(100) }
