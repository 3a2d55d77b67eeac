// Command review has one agent implement a task and another review it, for up to three rounds. Approved work is merged.
//
// Usage: review AUTHOR REVIEWER TASK
package main

import (
	"context"
	"log"
	"os"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

const reviewPrompt = "Review this work on the task: {{TASK}}\n\n!`git diff {{TARGET_BRANCH}}...HEAD`\n\n" +
	"If it is right, say <approved/>. Otherwise say what must change."

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: review AUTHOR REVIEWER TASK")
	}
	ctx, author, reviewer := context.Background(), protocol.AgentChoice{Agent: os.Args[1]}, protocol.AgentChoice{Agent: os.Args[2]}
	host := must(client.Dial(ctx, client.Options{}))
	wait := func(run protocol.Run, err error) protocol.Run {
		return must(client.Call(ctx, host, protocol.RunWait, protocol.RunIDParams{Run: must(run, err).ID}))
	}
	task := os.Args[3] + ". Commit your work."
	work := wait(client.Call(ctx, host, protocol.RunStart, protocol.StartRunParams{AgentChoice: author, Task: task}))
	for round := 0; round < 3 && work.Status == protocol.RunSucceeded; round++ {
		review := wait(client.Call(ctx, host, protocol.RunStart, protocol.StartRunParams{
			AgentChoice: reviewer, Sandbox: work.ID, Task: os.Args[3], Template: reviewPrompt,
			CompletionSignals: []string{"<approved/>"}, Merge: new(true),
		}))
		if review.Landed {
			return
		}
		work = wait(client.Call(ctx, host, protocol.RunSend, protocol.SendParams{Run: work.ID, Text: review.Text}))
	}
	log.Fatal("not approved; see: berth inbox")
}
