package protocol

import "time"

// PathParams names a file in a sandbox: absolute, or relative to the workspace.
type PathParams struct {
	Sandbox string `json:"sandbox"`
	Path    string `json:"path"`
}

// FileType is the type of a directory entry.
type FileType string

// The file types.
const (
	FileRegular   FileType = "file"
	FileDirectory FileType = "directory"
	FileSymlink   FileType = "symlink"
	FileOther     FileType = "other"
)

// FileInfo describes a file. A link is described itself, not followed.
type FileInfo struct {
	Name string   `json:"name"`
	Type FileType `json:"type"`
	Size int64    `json:"size"`
	// Mode holds the permission bits.
	Mode    uint32    `json:"mode"`
	ModTime time.Time `json:"modTime"`
	// Target is what a link points to, and TargetType what it leads to, if anything.
	Target     string   `json:"target,omitempty"`
	TargetType FileType `json:"targetType,omitempty"`
	// Hash is the SHA-256 of what fs/write wrote, in hex.
	Hash string `json:"hash,omitempty"`
}

// DirListing holds a directory's entries, sorted by name.
type DirListing struct {
	Entries   []FileInfo `json:"entries"`
	Truncated bool       `json:"truncated,omitempty"`
}

// ReadParams asks for up to Length bytes from Offset. Zero means as many as one reply holds.
type ReadParams struct {
	PathParams
	Offset int64 `json:"offset,omitempty"`
	Length int64 `json:"length,omitempty"`
	// Base reads the file as it was at the base.
	Base bool `json:"base,omitempty"`
}

// ReadResult is part of a file. EOF says that nothing follows it.
type ReadResult struct {
	Data []byte `json:"data"`
	EOF  bool   `json:"eof"`
	// Hash is the SHA-256 of the whole file, in hex. It comes with the part at offset zero.
	Hash string `json:"hash,omitempty"`
}

// WriteParams replaces a file in one step, making its directories if need be.
type WriteParams struct {
	PathParams
	Data []byte `json:"data"`
	// IfHash makes it a conflict unless the file still has that hash, and IfAbsent unless there is no file.
	IfHash   string `json:"ifHash,omitempty"`
	IfAbsent bool   `json:"ifAbsent,omitempty"`
}

// RenameParams moves Path to To, which must not exist unless Overwrite is set.
type RenameParams struct {
	PathParams
	To        string `json:"to"`
	Overwrite bool   `json:"overwrite,omitempty"`
}

// RemovePathParams deletes a file, or a directory that is empty unless Recursive is set.
type RemovePathParams struct {
	PathParams
	Recursive bool `json:"recursive,omitempty"`
}

// CopyDirection says which way fs/copy goes.
type CopyDirection string

// The directions.
const (
	CopyIn  CopyDirection = "in"
	CopyOut CopyDirection = "out"
)

// CopyParams copies a file or a tree between Path in the sandbox and HostPath,
// which is absolute or relative to the caller's directory.
type CopyParams struct {
	PathParams
	HostPath  string        `json:"hostPath"`
	Direction CopyDirection `json:"direction"`
	// Umask is taken off the mode of new files on the host. The default is 022.
	Umask *uint32 `json:"umask,omitempty"`
}

// CopyResult counts what was copied, apart from directories.
type CopyResult struct {
	Files int   `json:"files"`
	Bytes int64 `json:"bytes"`
}
