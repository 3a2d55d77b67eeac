package docker

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"
)

// traits are the ways in which an engine is set up that change what a container needs.
type traits struct {
	// Rootless: root in a container is the user who runs the engine.
	Rootless bool `json:"rootless,omitempty"`
	SELinux  bool `json:"selinux,omitempty"`
}

// traitsLast spares a run of creates the slowest of an engine's answers.
const traitsLast = time.Minute

func (e *engine) askTraits(ctx context.Context) (traits, error) {
	if known := e.traits.Load(); known != nil && time.Since(known.asked) < traitsLast {
		return known.traits, nil
	}
	info, err := e.security(ctx)
	if err != nil {
		return traits{}, e.failed("say how it is set up", err)
	}
	has := func(name string) bool {
		return slices.ContainsFunc(info.SecurityOptions, func(option string) bool { return strings.HasPrefix(option+",", "name="+name+",") })
	}
	found := traits{Rootless: info.Rootless || has("rootless"), SELinux: has("selinux")}
	e.traits.Store(&knownTraits{found, time.Now()})
	return found, nil
}

type knownTraits struct {
	traits
	asked time.Time
}

// securityInfo is a part of an engine's info. The library drops Rootless, which is all that an older Podman says.
type securityInfo struct {
	SecurityOptions []string
	Rootless        bool
}

func (e *engine) security(ctx context.Context) (info securityInfo, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://engine/v"+e.ClientVersion()+"/info", nil)
	if err != nil {
		return info, err
	}
	response, err := e.HTTPClient().Do(request)
	if err != nil {
		return info, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return info, errors.New(response.Status)
	}
	err = json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(&info)
	return info, err
}
