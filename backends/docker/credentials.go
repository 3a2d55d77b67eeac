package docker

import (
	"cmp"
	"context"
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

// registryAuth returns what `docker login` stored for an image's registry,
// encoded for the engine, or "" if it stored nothing.
func registryAuth(ctx context.Context, caller backends.Caller, image string) (string, error) {
	named, err := reference.ParseNormalizedNamed(image)
	if err != nil {
		return "", err
	}
	server := reference.Domain(named)
	if server == "docker.io" {
		server = hubKey
	}
	settings, err := loadSettings(caller)
	if err != nil {
		return "", err
	}
	auth := registry.AuthConfig{ServerAddress: server}
	if name := cmp.Or(settings.CredentialHelpers[server], settings.CredentialsStore); name != "" {
		err = askHelper(ctx, caller, name, &auth)
	} else {
		stored, fileErr := clicredentials.NewFileStore(settings).Get(server)
		auth.Username, auth.Password, err = stored.Username, stored.Password, fileErr
		auth.IdentityToken, auth.RegistryToken = stored.IdentityToken, stored.RegistryToken
	}
	if err != nil || auth == (registry.AuthConfig{ServerAddress: server}) {
		return "", err
	}
	return registry.EncodeAuthConfig(auth)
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
