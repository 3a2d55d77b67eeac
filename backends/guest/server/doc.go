// Package server is the guest: the program that is resident in every sandbox and runs commands, opens files and dials
// for the host. It has only the rights of the sandbox's user, and knows nothing of backends or editors.
//
// This package chooses the role, and routes each request. The work is done by the packages in ../internal: boot,
// process, terminal, files, ports and githelper.
package server
