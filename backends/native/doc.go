// Package native isolates a sandbox with Linux namespaces and needs nothing
// installed. The sandbox sees the host's system directories and the tools on the
// caller's PATH, read-only. It knows nothing of git, agents or editors.
package native
