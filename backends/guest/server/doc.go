// Package server is the guest: the program that is resident in every sandbox and
// runs commands, opens files and dials for the host. It has only the rights of
// the sandbox's user, and knows nothing of backends, git or editors.
package server
