package watch

import "golang.org/x/sys/unix"

// maxWatchedEntries is no limit here, since inotify watches directories.
const maxWatchedEntries = maxEntries

// eventlessFileSystem names the file system at dir, if it is one that others can change without an event.
func eventlessFileSystem(dir string) string {
	var info unix.Statfs_t
	if unix.Statfs(dir, &info) != nil {
		return ""
	}
	return map[uint32]string{
		unix.NFS_SUPER_MAGIC: "NFS", unix.SMB_SUPER_MAGIC: "SMB", unix.SMB2_SUPER_MAGIC: "SMB", unix.CIFS_SUPER_MAGIC: "SMB",
		unix.V9FS_MAGIC: "9P", unix.FUSE_SUPER_MAGIC: "FUSE", unix.CEPH_SUPER_MAGIC: "Ceph",
	}[uint32(info.Type)]
}
