// Goroutines that give up their threads all the time, and in between overwrite the frames from which they did so.
package main

import (
	"runtime"
	"time"
)

//go:noinline
func yield() { runtime.Gosched() }

//go:noinline
func work(depth int) int {
	if depth == 0 {
		return 0
	}
	return work(depth-1) + 1
}

func main() {
	for count := 0; count < 4; count++ {
		go func() {
			for {
				yield()
				work(20)
			}
		}()
	}
	time.Sleep(300 * time.Millisecond)
}
