// Command parallel runs several tasks at once, each in a sandbox and on a branch of its own.
//
// Usage: parallel TASK...
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	ctx := context.Background()
	host := must(client.Dial(ctx, client.Options{}))
	var runs []protocol.Run
	for _, task := range os.Args[1:] {
		runs = append(runs, must(client.Call(ctx, host, protocol.RunStart, protocol.StartRunParams{Task: task + ". Commit your work."})))
	}
	for _, run := range runs {
		run = must(client.Call(ctx, host, protocol.RunWait, protocol.RunIDParams{Run: run.ID}))
		fmt.Printf("%q %s on %s %q\n", run.Title, run.Status, run.Branch, run.Error+run.Question)
	}
}
