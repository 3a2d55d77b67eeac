// Command parallel runs several tasks at once, each in a sandbox and on a branch of its own.
//
// Usage: parallel AGENT TASK...
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func main() {
	if len(os.Args) < 3 {
		log.Fatal("usage: parallel AGENT TASK...")
	}
	if err := runAll(context.Background(), os.Args[1], os.Args[2:]); err != nil {
		log.Fatal(err)
	}
}

func runAll(ctx context.Context, agent string, tasks []string) error {
	host, err := client.Dial(ctx, client.Options{})
	if err != nil {
		return err
	}
	defer host.Close()
	var ids []string
	for _, task := range tasks {
		run, err := client.Call(ctx, host, protocol.RunStart, protocol.StartRunParams{
			AgentChoice: protocol.AgentChoice{Agent: agent}, Prompt: task + ". Commit your work.",
		})
		if err != nil {
			return err
		}
		ids = append(ids, run.ID)
	}
	var failures []error
	for _, id := range ids {
		run, err := client.Call(ctx, host, protocol.RunWait, protocol.RunIDParams{Run: id})
		if err != nil {
			return err
		}
		fmt.Printf("%s %s: %d commits on %s\n", id, run.Status, len(run.Commits), run.Branch)
		if run.Status != protocol.RunSucceeded {
			failures = append(failures, fmt.Errorf("%s: %q", id, run.Error))
		}
	}
	return errors.Join(failures...)
}
