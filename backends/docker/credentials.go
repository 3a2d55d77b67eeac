package docker

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os/exec"

	"github.com/distribution/reference"
	clicredentials "github.com/docker/cli/cli/config/credentials"
	helper "github.com/docker/docker-credential-helpers/client"
	"github.com/docker/docker-credential-helpers/credentials"
	"github.com/docker/docker/api/types/registry"

	"github.com/berth/berth/backends"
)

// hubKey is the name under which `docker login` files the default registry's credentials.
const hubKey = "https://index.docker.io/v1/"

// registryAuth returns what `docker login` stored for the registry of an image, whose name is well formed.
// A public image needs none, and a private one then fails with the warning beside it.
func registryAuth(ctx context.Context, caller backends.Caller, image string) registry.AuthConfig {
	auth := registry.AuthConfig{ServerAddress: hubKey}
	if named, err := reference.ParseNormalizedNamed(image); err == nil && reference.Domain(named) != "docker.io" {
		auth.ServerAddress = reference.Domain(named)
	}
	if err := fillAuth(ctx, caller, &auth); err != nil {
		caller.Warn(fmt.Sprintf("pulling %s without credentials: %v", image, err))
	}
	return auth
}

func fillAuth(ctx context.Context, caller backends.Caller, auth *registry.AuthConfig) error {
	settings, err := loadSettings(caller)
	if err != nil {
		return err
	}
	if name := cmp.Or(settings.CredentialHelpers[auth.ServerAddress], settings.CredentialsStore); name != "" {
		return askHelper(ctx, caller, name, auth)
	}
	stored, err := clicredentials.NewFileStore(settings).Get(auth.ServerAddress)
	auth.Username, auth.Password = stored.Username, stored.Password
	auth.IdentityToken, auth.RegistryToken = stored.IdentityToken, stored.RegistryToken
	return err
}

// askHelper runs the helper as the caller would. The Docker CLI's own code would use the host's PATH and environment.
func askHelper(ctx context.Context, caller backends.Caller, name string, auth *registry.AuthConfig) error {
	path, err := caller.LookPath("docker-credential-" + name)
	if err != nil {
		return err
	}
	found, err := helper.Get(func(args ...string) helper.Program {
		cmd := exec.CommandContext(ctx, path, args...)
		cmd.Dir, cmd.Env = "/", caller.Env.With("PATH="+caller.SafePath())
		return helperProgram{cmd}
	}, auth.ServerAddress)
	switch {
	case credentials.IsErrCredentialsNotFound(err):
	case err != nil:
		return err
	case found.Username == "<token>":
		auth.IdentityToken = found.Secret
	default:
		auth.Username, auth.Password = found.Username, found.Secret
	}
	return nil
}

type helperProgram struct{ *exec.Cmd }

func (p helperProgram) Input(in io.Reader) { p.Stdin = in }
