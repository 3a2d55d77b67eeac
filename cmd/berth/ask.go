package main

import (
	"context"
	"fmt"
	"os"
	"strings"
)

func canAsk() bool { return isTerminal(os.Stdin) && isTerminal(os.Stderr) }

// askLine reads no more than the answer, since a command may want the rest of the input. The end of the input is an empty one.
func askLine(ctx context.Context, question string) (string, error) {
	fmt.Fprint(os.Stderr, clearLine(), question)
	answer := make(chan string, 1)
	// If ctx ends first, this ends with the program.
	go func() {
		var line []byte
		for next := make([]byte, 1); ; line = append(line, next[0]) {
			if n, _ := os.Stdin.Read(next); n == 0 || next[0] == '\n' {
				answer <- strings.TrimSpace(string(line))
				return
			}
		}
	}()
	select {
	case text := <-answer:
		return text, nil
	case <-ctx.Done():
		fmt.Fprintln(os.Stderr)
		return "", exitError{code: exitFailure}
	}
}
