package cli

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) sendCommand() *cobra.Command {
	var params protocol.SendParams
	var follow bool
	cmd := &cobra.Command{
		Use:   "send NAME [TEXT]",
		Short: "Go on with an agent's conversation",
		Long: "Send a message to the agent of a sandbox's latest run, and print the id of the run that takes it.\n" +
			"If the agent is at work, the message waits for the end of its turn. A TEXT of - reads stdin.",
		Example: "  berth send fix 'use the second option'\n  berth send fix --now 'stop, that file is generated'\n" +
			"  berth send fix --comment 'src/login.go:42: this can be nil' --follow",
		Args: wantArgs(1, -1, "the name of a sandbox and a message"),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if len(args) > 2 {
				return usageError("send takes the message as one argument, so put it in quotes")
			}
			if params.Run = args[0]; len(args) == 2 {
				params.Text = args[1]
			} else if len(params.Comments) == 0 {
				return usageError("send needs a message after the name")
			}
			if params.Text == "-" {
				if params.Text, err = readPiped(os.Stdin); err != nil {
					return err
				}
			}
			if !utf8.ValidString(params.Text) {
				return usageError("the message must be UTF-8 text")
			}
			return c.connected(func(ctx context.Context, host *client.Client, _ []string) error {
				run, err := client.Call(ctx, host, protocol.RunSend, params)
				if err == nil && follow {
					return c.followRun(ctx, host, run)
				}
				return report(c, run, err, func(run protocol.Run) { printSent(run, params.Now) })
			})(cmd, args)
		},
		ValidArgsFunction: c.names(protocol.ListParams{}, false),
	}
	flags := cmd.Flags()
	flags.BoolVar(&params.Now, "now", false, "interrupt the agent if it is at work")
	flags.BoolVarP(&follow, "follow", "f", false, "watch the run to its end, as berth run does")
	attachFlag(flags, &params.Attach)
	flags.Var((*commentsFlag)(&params.Comments), "comment", "add a comment on a line of the diff: `PATH:LINE:TEXT`")
	return c.withJSON(cmd)
}

func printSent(run protocol.Run, now bool) {
	fmt.Println(run.ID)
	if run.Queued > 0 && !now {
		printNote("%s gets the message after its turn; --now interrupts it", run.Agent)
	} else {
		printNote("`berth logs %s -f` shows it at work", run.ID)
	}
}

// commentsFlag is a flag that can be repeated.
type commentsFlag []protocol.Comment

func (f *commentsFlag) String() string { return "" }
func (f *commentsFlag) Type() string   { return "stringArray" }

func (f *commentsFlag) Set(text string) error {
	parts := regexp.MustCompile(`(?s)^(.+?):(\d{1,9}):\s*(.+)$`).FindStringSubmatch(text)
	if parts == nil {
		return usageError("write it as in 'src/login.go:42: this can be nil'")
	}
	line, err := strconv.Atoi(parts[2])
	*f = append(*f, protocol.Comment{Path: parts[1], Line: line, Text: parts[3]})
	return err
}
