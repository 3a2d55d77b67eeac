package cli

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) imageCommand() *cobra.Command {
	return group(&cobra.Command{
		Use: "image", Short: "Build, pull and remove images", Example: "  berth image build",
	}, c.imageBuildCommand(),
		c.onImage(&cobra.Command{
			Use: "pull [IMAGE]", Short: "Get an image ahead of time: by default the project's, which is built if it has a Dockerfile",
			Example: "  berth image pull\n  berth image pull node:22",
		}, protocol.ImagePull),
		c.onImage(&cobra.Command{
			Use: "rm [IMAGE]", Aliases: []string{"remove"}, Short: "Remove an image that no sandbox has: by default the project's",
			Example: "  berth image rm my-image",
		}, protocol.ImageRemove))
}

func (c *cli) imageBuildCommand() *cobra.Command {
	var params protocol.BuildImageParams
	cmd := &cobra.Command{
		Use:     "build",
		Short:   "Build the project's Dockerfile, or the built-in one",
		Long:    "Build an image and print its name. Without --tag it takes the place of the one that sandboxes get from that Dockerfile.",
		Example: "  berth image build\n  berth image build --dockerfile tools/Dockerfile --tag my-image",
		Args:    noArgs,
		RunE: c.connected(func(ctx context.Context, host *client.Client, _ []string) error {
			image, err := client.Call(ctx, host, protocol.ImageBuild, params)
			return report(c, image, err, printImage)
		}),
	}
	cmd.Flags().StringVarP(&params.Dockerfile, "dockerfile", "f", "", "build this `FILE`")
	cmd.Flags().StringVarP(&params.Tag, "tag", "t", "", "give the image this `NAME`")
	cmd.Flags().StringVar(&params.Context, "context", "", "let COPY read this `DIR` (default the top of the project)")
	cmd.Flags().StringArrayVar((*[]string)(&params.Args), "build-arg", nil,
		"set the build argument `NAME[=VALUE]`; a bare name passes yours")
	cmd.Flags().BoolVar(&params.NoCache, "no-cache", false, "run every step again, as for newer agents")
	return c.withJSON(cmd)
}

func (c *cli) onImage(cmd *cobra.Command, method protocol.Request[protocol.ImageParams, protocol.Image]) *cobra.Command {
	cmd.Args = wantArgs(0, 1, "")
	cmd.RunE = c.connected(func(ctx context.Context, host *client.Client, args []string) error {
		image, err := client.Call(ctx, host, method, protocol.ImageParams{Image: strings.Join(args, "")})
		return report(c, image, err, printImage)
	})
	return c.withJSON(cmd)
}

func printImage(image protocol.Image) {
	if image.ID == "" {
		printNote("there is no image %s", image.Image)
	} else {
		fmt.Println(image.Image)
	}
}
