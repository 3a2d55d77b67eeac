package guest

// Where the host serves a sandbox, on the sandbox's own loopback.
const (
	// ProxyAddress speaks HTTP and SOCKS5.
	ProxyAddress = "127.0.0.1:13128"
	// ServiceAddress has the services whose keys stay on the host, and at CredentialPath the credentials that it lends.
	ServiceAddress = "127.0.0.1:13129"
	CredentialPath = "/.credential"
)

// Credential is the answer at CredentialPath, to a query with a host and a path.
type Credential struct {
	Username string `json:"username"`
	Password string `json:"password"`
}

// The roles in which a sandbox's own programs start the guest program.
const (
	// RoleConnect, given a host and a port, joins its standard streams to them, through the proxy if there is one.
	RoleConnect = "connect"
	// RoleCredential is a credential helper for git.
	RoleCredential = "credential"
	// RoleGH, given the lent hosts with commas between, runs GitHub's gh with their credentials and the other arguments.
	RoleGH = "gh"
)

// ToolsVariable names a directory that goes before a command's PATH.
const ToolsVariable = "BERTH_TOOLS"

// ToolsDir is that directory, for the sandbox's user.
const ToolsDir = OwnDir + "/bin"

// SSHConfig is the system-wide config of a sandbox's ssh, which reads no proxy variables.
// Nobody may be there to confirm a new host's key.
const SSHConfig = "Host * !localhost !127.0.0.1 !::1\n" +
	"  ProxyCommand " + Path + " " + Verb + " " + RoleConnect + " '%h' '%p'\n" +
	"  StrictHostKeyChecking accept-new\n"
