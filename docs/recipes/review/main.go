// Command review has one agent implement a task and another review it, for up to three rounds. Approved work is merged.
//
// Usage: review AUTHOR REVIEWER TASK
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

const reviewPrompt = "Review this work on the task: {{TASK}}\n\n!`git diff {{TARGET_BRANCH}}...HEAD`\n\n" +
	"If it is right, say <approved/>. Otherwise say what must change."

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: review AUTHOR REVIEWER TASK")
	}
	if err := loop(context.Background(), os.Args[1], os.Args[2], os.Args[3]); err != nil {
		log.Fatal(err)
	}
}

func loop(ctx context.Context, author, reviewer, task string) error {
	host, err := client.Dial(ctx, client.Options{})
	if err != nil {
		return err
	}
	defer host.Close()
	sandbox, prompt := fmt.Sprint("review-", os.Getpid()), task+". Commit your work."
	for range 3 {
		if _, err := work(ctx, host, sandbox, author, protocol.StartRunParams{Prompt: prompt}); err != nil {
			return err
		}
		review, err := work(ctx, host, sandbox, reviewer, protocol.StartRunParams{
			Template: reviewPrompt, Args: []string{"TASK=" + task}, CompletionSignals: []string{"<approved/>"},
		})
		if err != nil {
			return err
		}
		if review.CompletionSignal != "" {
			_, err := client.Call(ctx, host, protocol.ChangesMerge, protocol.MergeParams{Sandbox: sandbox, Remove: true})
			return err
		}
		prompt = "Act on this review, and commit your work.\n\n" + review.Text
	}
	return fmt.Errorf("not approved; see: berth diff %s", sandbox)
}

// work runs an agent to its end.
func work(ctx context.Context, host *client.Client, sandbox, agent string, params protocol.StartRunParams) (protocol.Run, error) {
	params.Sandbox, params.Agent = sandbox, agent
	run, err := client.Call(ctx, host, protocol.RunStart, params)
	if err == nil {
		fmt.Printf("%s is at work: berth logs %s -f\n", agent, run.ID)
		run, err = client.Call(ctx, host, protocol.RunWait, protocol.RunIDParams{Run: run.ID})
	}
	if err == nil && run.Status != protocol.RunSucceeded {
		err = fmt.Errorf("%s %s: %q", run.ID, run.Status, run.Error)
	}
	return run, err
}
