package guest

// Places inside every sandbox.
const (
	// Path is where a backend puts the guest program.
	Path = "/.berth/berth"
	// Home is the home of the sandbox's user, and UserName that user's name unless the image has its own.
	Home     = "/home/" + UserName
	UserName = "agent"
	// OwnDir has the files that berth writes for the user's programs.
	OwnDir = Home + "/.config/berth"
)

// Verb is the first argument that makes a berth program act as a guest. The second is a role.
const Verb = "__guest"

// The roles in which a backend starts the guest program.
const (
	// RoleInit is process 1, accepting connections on the listening socket that is descriptor 3.
	RoleInit = "init"
	// RoleContainer is process 1 started as root, with a ContainerSetup in JSON as
	// its argument. It prepares the image, gives up root and accepts connections from RoleRelay.
	RoleContainer = "container"
	// RolePrepare does only the preparing of RoleContainer, and exits.
	RolePrepare = "prepare"
	// RoleRelay joins its standard streams to a RoleContainer guest. It must run as RelayUID.
	RoleRelay = "relay"
	// RoleStartDaemon is RoleRelay, started as root, for a container whose process 1 is not berth's. If no guest is
	// there it prepares the image and starts one, as the owner of Home.
	RoleStartDaemon = "lodger"
	// RoleStopDaemon, as root, stops that guest and waits for it.
	RoleStopDaemon = "evict"
	// RoleOnce serves one connection on its standard streams, and exits.
	RoleOnce = "once"
	// RoleCover runs outside the sandbox. Given the path of its mount namespace and backends.CoverArgs, it adds those mounts there.
	RoleCover = "cover"
	// RoleJoin runs the role in its arguments with the rights of the user namespace that is descriptor 3.
	RoleJoin = "join"
)

// KeepSetID is an argument of RoleInit and RoleOnce. It lets commands set the set-uid and set-gid bits anywhere, and is
// for a sandbox that can write no directory of the host, or whose writes are filtered further out.
const KeepSetID = "keep-set-id"

// OwnKernel is an argument of RoleOnce in a virtual machine, from which no socket leads to the host.
// It spares root's commands the Landlock rules, under which they could not mount.
const OwnKernel = "own-kernel"

// RelayUID is the only user whose connections a RoleContainer guest accepts. It
// differs from the sandbox's user, who can thus neither pose as the host nor end its relay.
const RelayUID = 65533

// StopSignal asks process 1 to end the other processes and exit. Other signals
// are ignored, so that `kill 1` or `pkill berth` inside does no harm.
const StopSignal = "SIGPWR"

// ContainerSetup tells RoleContainer whom to become.
type ContainerSetup struct {
	UID int `json:"uid"`
	GID int `json:"gid"`
	// Volumes are mount points to hand to that user. Their contents are left alone.
	Volumes []string `json:"volumes"`
	// Args are for the guest that then serves, as those of RoleInit are.
	Args []string `json:"args,omitempty"`
}

// Hosts is the /etc/hosts of a system with only a loopback.
func Hosts(hostname string) string { return "127.0.0.1 localhost " + hostname + "\n::1 localhost\n" }

// Where the host serves a sandbox, on the sandbox's own loopback.
const (
	// ProxyAddress speaks HTTP and SOCKS5.
	ProxyAddress = "127.0.0.1:13128"
	// ServiceAddress has the services whose keys stay on the host, and at CredentialPath the git credentials that the sandbox may use.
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
	// RoleGH, given the hosts that have a credential, separated by commas, runs GitHub's gh with their credentials and the other arguments.
	RoleGH = "gh"
)

// ToolsVariable names directories that go before a command's PATH.
const ToolsVariable = "BERTH_TOOLS"

// ToolsDir is one of those, for the sandbox's user.
const ToolsDir = OwnDir + "/bin"

// ReadBashrc ends the system's profile. An interactive login shell, as SSH opens, so reads ~/.bashrc like any other shell.
// On other systems the ~/.profile that a new home is given does that.
const ReadBashrc = `case $BASH_VERSION:$- in ?*:*i*)
	[ -e ~/.bash_profile ] || [ -e ~/.bash_login ] || [ -e ~/.profile ] || [ ! -r ~/.bashrc ] || . ~/.bashrc ;;
esac
`

// SSHConfig is the system-wide config of a sandbox's ssh, which reads no proxy variables.
// Nobody may be there to confirm a new host's key.
const SSHConfig = "Host * !localhost !127.0.0.1 !::1\n" +
	"  ProxyCommand " + Path + " " + Verb + " " + RoleConnect + " '%h' '%p'\n" +
	"  StrictHostKeyChecking accept-new\n"

// NodeProxyVariable makes Node's own fetch use the proxy. Node 22 then warns of an experiment as each process starts.
// The option that hides one warning is fatal before Node 20.11, so the guest has Node load NodePreload instead.
const (
	NodeProxyVariable = "NODE_USE_ENV_PROXY"
	NodePreload       = "/etc/berth/quiet-proxy.cjs"
	// Where it has nothing to do, it takes itself out of the options that the process sees and passes on.
	NodePreloadText = `const emit = process.emit;
const isYarn = /\/yarn(pkg|-[\d.]+)?(\.c?js)?$/.test(process.argv[1]);
if (isYarn) {
  // Yarn 1 says at each command that there is no connection, unless it finds an address besides 127.0.0.1 and ::1.
  const os = require('os'), list = os.networkInterfaces;
  os.networkInterfaces = () => Object.assign({ proxy: [{ address: '127.0.0.2', family: 'IPv4', internal: true }] }, list());
}
if (process.versions.node.startsWith('22.')) {
  process.emit = function (name, warning) {
    if (name !== 'warning' || !warning || warning.code !== 'UNDICI-EHPA') return emit.apply(this, arguments);
    return true;
  };
  // A worker has warned before it loads this file.
  process.on('worker', ({ stderr }) => {
    const push = stderr.push;
    stderr.push = (chunk, encoding) => push.call(stderr, /^\(node:\d+\) \[UNDICI-EHPA\]/.test(chunk) ? '' : chunk, encoding);
  });
} else if (process.env.NODE_OPTIONS && !isYarn) {
  process.env.NODE_OPTIONS = process.env.NODE_OPTIONS.replace('--require=' + __filename, '').trim();
  if (!process.env.NODE_OPTIONS) delete process.env.NODE_OPTIONS;
}
`
)

// PrependPrefix goes before the name of a variable. The guest puts the value in front of that variable's own, whoever has set that.
const PrependPrefix = "BERTH_PREPEND_"
