package forge

import (
	"net/url"
	"strings"
)

// remote is the address of a repository, without the credentials that its URL may hold. It is empty for a local path.
type remote struct{ host, path string }

func parseRemote(address string) remote {
	var host, path string
	if strings.Contains(address, "://") {
		parsed, err := url.Parse(address)
		if err != nil {
			return remote{}
		}
		host, path = parsed.Hostname(), parsed.Path
	} else if before, after, found := strings.Cut(address, ":"); found && !strings.Contains(before, "/") {
		// As in git, [user@]host:path is SSH only if no slash comes before the colon.
		host, path = before[strings.LastIndex(before, "@")+1:], after
	}
	if host == "" {
		return remote{}
	}
	return remote{host: strings.ToLower(host), path: strings.TrimSuffix(strings.Trim(path, "/"), ".git")}
}

// owner is the user or group that has the repository, or "" if the address names none.
func (r remote) owner() string {
	return r.path[:max(0, strings.LastIndex(r.path, "/"))]
}

// hostOf reads a setting like GITLAB_HOST, which may have a scheme and a port.
func hostOf(setting string) string {
	if !strings.Contains(setting, "://") {
		setting = "https://" + setting
	}
	return parseRemote(setting).host
}
