// Package microvm runs a sandbox in a virtual machine with its own kernel, on QEMU's
// microvm machine. It knows nothing of git, agents or editors.
//
// One jail holds a supervisor, QEMU and two virtiofsd. Its mounts decide what the machine
// can read and write, so root inside cannot change that. Inside, berth is the init: it puts
// the root together, and starts the guest as the sandbox's user in a pid namespace.
package microvm
