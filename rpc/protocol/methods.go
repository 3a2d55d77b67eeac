// Package protocol holds the plain data types, method names and error kinds of
// berth's JSON-RPC protocol. Any package may import it, so it imports none of
// berth's and has no behaviour beyond encoding.
//
// A struct field without omitempty or omitzero is required.
package protocol

import "reflect"

// Request names a method that takes P and answers with R.
type Request[P, R any] struct{ Method string }

// Notification names a method that carries P and gets no answer.
type Notification[P any] struct{ Method string }

// Empty is the params or result of a method that has none.
type Empty struct{}

// Requests, from client to host.
var (
	Initialize = request[InitializeParams, InitializeResult]("initialize")
	Shutdown   = request[Empty, *Empty]("shutdown")

	SandboxCreate   = request[CreateParams, Sandbox]("sandbox/create")
	SandboxGet      = request[SandboxParams, Sandbox]("sandbox/get")
	SandboxList     = request[ListParams, ListResult]("sandbox/list")
	SandboxStart    = request[SandboxParams, Sandbox]("sandbox/start")
	SandboxStop     = request[SandboxParams, Sandbox]("sandbox/stop")
	SandboxRecreate = request[RecreateParams, RecreateResult]("sandbox/recreate")
	SandboxRemove   = request[RemoveParams, RemoveResult]("sandbox/remove")
	SandboxRestore  = request[RestoreParams, Sandbox]("sandbox/restore")
	SandboxPin      = request[PinParams, Sandbox]("sandbox/pin")
	SandboxFork     = request[ForkParams, Sandbox]("sandbox/fork")
	SandboxPrune    = request[PruneParams, PruneResult]("sandbox/prune")

	CheckpointCreate = request[CheckpointParams, Checkpoint]("checkpoint/create")
	CheckpointList   = request[SandboxParams, Checkpoints]("checkpoint/list")
	CheckpointRewind = request[RewindParams, RewindResult]("checkpoint/rewind")

	ConfigShow   = request[Empty, Config]("config/show")
	ConfigSchema = request[Empty, map[string]any]("config/schema")
	TrustGet     = request[TrustParams, Trust]("trust/get")
	TrustGrant   = request[GrantTrustParams, Trust]("trust/grant")
	TrustRevoke  = request[TrustParams, Trust]("trust/revoke")
	ProjectInit  = request[InitParams, InitResult]("project/init")

	ImageBuild  = request[BuildImageParams, Image]("image/build")
	ImagePull   = request[ImageParams, Image]("image/pull")
	ImageRemove = request[ImageParams, Image]("image/remove")

	ExecRun    = request[RunParams, RunResult]("exec/run")
	ExecStart  = request[StartParams, StartResult]("exec/start")
	ExecInput  = request[InputParams, Empty]("exec/input")
	ExecAck    = request[AckParams, Empty]("exec/ack")
	ExecResize = request[ResizeParams, Empty]("exec/resize")
	ExecSignal = request[SignalParams, Empty]("exec/signal")
	ExecLogs   = request[DetachedParams, LogsResult]("exec/logs")
	ExecKill   = request[DetachedParams, Empty]("exec/kill")

	FSStat   = request[PathParams, FileInfo]("fs/stat")
	FSList   = request[PathParams, DirListing]("fs/list")
	FSRead   = request[ReadParams, ReadResult]("fs/read")
	FSWrite  = request[WriteParams, FileInfo]("fs/write")
	FSMkdir  = request[PathParams, Empty]("fs/mkdir")
	FSRename = request[RenameParams, Empty]("fs/rename")
	FSRemove = request[RemovePathParams, Empty]("fs/remove")
	FSCopy   = request[CopyParams, CopyResult]("fs/copy")

	ChangesList    = request[SandboxParams, ChangesResult]("changes/list")
	ChangesDiff    = request[DiffParams, DiffResult]("changes/diff")
	ChangesFetch   = request[SandboxParams, FetchResult]("changes/fetch")
	ChangesMerge   = request[MergeParams, MergeResult]("changes/merge")
	ChangesApply   = request[ApplyParams, ApplyResult]("changes/apply")
	ChangesPush    = request[PushParams, PushResult]("changes/push")
	ChangesDiscard = request[DiscardParams, DiscardResult]("changes/discard")
	ChangesUpdate  = request[UpdateParams, UpdateResult]("changes/update")

	RunStart       = request[StartRunParams, Run]("run/start")
	RunSend        = request[SendParams, Run]("run/send")
	RunGet         = request[RunIDParams, Run]("run/get")
	RunWait        = request[RunIDParams, Run]("run/wait")
	RunCancel      = request[RunIDParams, Run]("run/cancel")
	RunList        = request[ListRunsParams, Runs]("run/list")
	RunSubscribe   = request[SubscribeRunParams, SubscribeRunResult]("run/subscribe")
	RunUnsubscribe = request[RunIDParams, Empty]("run/unsubscribe")

	InboxList = request[InboxParams, Inbox]("inbox/list")

	AgentList    = request[Empty, Agents]("agent/list")
	AgentPrepare = request[PrepareAgentParams, PrepareAgentResult]("agent/prepare")
	LoginList    = request[Empty, Logins]("login/list")
	LoginImport  = request[LoginParams, Logins]("login/import")
	LoginRemove  = request[LoginParams, Logins]("login/remove")

	WatchSubscribe   = request[SubscribeParams, SubscribeResult]("watch/subscribe")
	WatchUnsubscribe = request[SandboxParams, Empty]("watch/unsubscribe")

	SSHTarget     = request[SandboxParams, SSHTargetResult]("ssh/target")
	SSHConfig     = request[Empty, SSHConfigResult]("ssh/config")
	SSHInstall    = request[Empty, SSHInstallResult]("ssh/install")
	SSHUninstall  = request[Empty, SSHInstallResult]("ssh/uninstall")
	SSHListen     = request[SSHListenParams, SSHListenResult]("ssh/listen")
	EditorCommand = request[EditorParams, EditorResult]("editor/command")

	PortPublish   = request[PortParams, Port]("port/publish")
	PortList      = request[SandboxParams, PortListing]("port/list")
	PortUnpublish = request[PortParams, Empty]("port/unpublish")

	NetLog   = request[NetParams, NetEntries]("net/log")
	NetAllow = request[NetParams, NetRules]("net/allow")
	NetDeny  = request[NetParams, NetRules]("net/deny")

	SecretSet    = request[SetSecretParams, Secrets]("secret/set")
	SecretList   = request[Empty, Secrets]("secret/list")
	SecretRemove = request[SecretParams, Secrets]("secret/remove")

	HostStatus = request[Empty, HostInfo]("host/status")
	HostStop   = request[Empty, Empty]("host/stop")
	HostDoctor = request[DoctorParams, DoctorResult]("host/doctor")
)

// Notifications from client to host.
var (
	Initialized   = notification[Empty]("initialized")
	Exit          = notification[Empty]("exit")
	CancelRequest = notification[CancelParams]("$/cancelRequest")
)

// Notifications from host to client.
var (
	Progress         = notification[ProgressParams]("$/progress")
	ShowMessage      = notification[MessageParams]("window/showMessage")
	SandboxDidChange = notification[SandboxChange]("sandbox/didChange")
	ExecOutput       = notification[OutputParams]("exec/output")
	ExecExit         = notification[ExitParams]("exec/exit")
	RunDidEmit       = notification[RunEvent]("run/event")
	RunDidChange     = notification[RunChange]("run/didChange")
	WatchDidChange   = notification[WatchEvent]("watch/didChange")
	WatchDidOverlap  = notification[Overlap]("watch/didOverlap")
	PortDidListen    = notification[Listening]("port/didListen")
	NetDidRefuse     = notification[NetRefusal]("net/didRefuse")
	WatchDidAlert    = notification[Alert]("watch/didAlert")
)

// Signature describes one method. Result is nil for a notification.
type Signature struct {
	Method         string
	Params, Result reflect.Type
}

var catalog []Signature

// Catalog lists every method of the protocol.
func Catalog() []Signature { return append([]Signature(nil), catalog...) }

func request[P, R any](method string) Request[P, R] {
	catalog = append(catalog, Signature{method, reflect.TypeFor[P](), reflect.TypeFor[R]()})
	return Request[P, R]{method}
}

func notification[P any](method string) Notification[P] {
	catalog = append(catalog, Signature{Method: method, Params: reflect.TypeFor[P]()})
	return Notification[P]{method}
}
