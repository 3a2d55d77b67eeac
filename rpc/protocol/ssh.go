package protocol

// SSHTargetResult is all that `ssh -F ConfigFile Host` needs to open a sandbox.
type SSHTargetResult struct {
	Host       string `json:"host"`
	ConfigFile string `json:"configFile"`
	Workspace  string `json:"workspace"`
	// IdentityFile holds the key that opens this sandbox, and no other.
	IdentityFile string `json:"identityFile"`
	// Installed says that the user's own SSH config includes ConfigFile, so that plain `ssh Host` works.
	Installed bool `json:"installed"`
	// Client is the ssh program on the caller's PATH, outside every directory
	// that a sandbox can write. It is absent if there is none.
	Client string `json:"client,omitempty"`
}

// SSHConfigResult is an OpenSSH client config that reaches every sandbox.
type SSHConfigResult struct {
	ConfigFile string `json:"configFile"`
	Text       string `json:"text"`
}

// SSHInstallResult tells of the Include line in the user's own SSH config.
type SSHInstallResult struct {
	File string `json:"file"`
	Line string `json:"line"`
	// Changed is false if the file was as wanted already.
	Changed bool `json:"changed"`
}

// SSHListenParams opens the gateway on the host's loopback, until the client leaves. Without a port it takes a free one.
type SSHListenParams struct {
	Port uint16 `json:"port,omitempty"`
}

// SSHListenResult says where to connect. The user name there is a sandbox's SSH host.
type SSHListenResult struct {
	Port uint16 `json:"port"`
	// Fingerprint is that of the gateway's host key.
	Fingerprint string `json:"fingerprint"`
}

// EditorParams asks how to open a sandbox's workspace in an editor.
type EditorParams struct {
	Sandbox string `json:"sandbox"`
	// Editor is a program, or jetbrains. The default is the config's, or else one that is installed.
	Editor string `json:"editor,omitempty"`
	// Local means the workspace's directory on the host.
	Local bool `json:"local,omitempty"`
}

// EditorResult has the command to run, unless the editor has none for it.
type EditorResult struct {
	Command []string `json:"command,omitempty"`
	// Target is absent for a local directory.
	Target *SSHTargetResult `json:"target,omitempty"`
}
