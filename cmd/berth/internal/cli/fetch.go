package cli

import (
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) fetchCommand() *cobra.Command {
	return c.withJSON(c.onSandbox(&cobra.Command{
		Use:     "fetch NAME",
		Short:   "Bring a sandbox's branches to your repository, as berth-NAME/BRANCH",
		Example: "  berth fetch fix\n  git log berth-fix/berth/fix",
		RunE: request(c, protocol.ChangesFetch, sandboxArg, func(result protocol.FetchResult) {
			var rows [][]string
			for _, ref := range result.Refs {
				rows = append(rows, []string{ref.SHA[:12], strings.TrimPrefix(ref.Ref, "refs/remotes/"), ref.Repository})
			}
			printTable(rows)
			if len(rows) == 0 {
				printNote("there is nothing to fetch")
			}
		}),
	}))
}

// UploadPackVerb is written into users' git configs, so it cannot change.
const UploadPackVerb = "__upload-pack"

// uploadPackCommand is the far end of `git fetch berth-NAME`. Git appends the remote's path, which is ignored.
func (c *cli) uploadPackCommand() *cobra.Command {
	return &cobra.Command{
		Use:                UploadPackVerb + " STATE_DIR ID PATH",
		Hidden:             true,
		DisableFlagParsing: true,
		Args:               wantArgs(3, 3, "a state directory, an id and a path"),
		RunE: func(cmd *cobra.Command, args []string) error {
			options := c.options()
			options.StateDir, options.Dir = args[0], "/"
			process, err := client.Exec(cmd.Context(), options, protocol.StartParams{Command: protocol.Command{
				Sandbox: args[1], Command: []string{"git", "upload-pack", "."},
				Env: protocol.Env{"GIT_PROTOCOL=" + os.Getenv("GIT_PROTOCOL")},
			}})
			if err != nil {
				return err
			}
			return relay(process)
		},
	}
}
