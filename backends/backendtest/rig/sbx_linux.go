package rig

import (
	_ "embed"
	"fmt"
	"testing"
)

//go:embed sbx.sh
var sbxScript string

// SBX returns a directory with a stand-in for sbx, which says that it is version. Its default template is ToolsImage.
func SBX(t testing.TB, version string) string {
	t.Helper()
	Tool(t, "docker")
	bin := TempDir(t)
	WriteFile(t, bin+"/sbx", fmt.Sprintf("#!/bin/bash\nexport DOCKER_HOST=%s\nWORLD=%s TEMPLATE=%s VERSION=%s\n%s", Docker(t).Host, bin,
		ToolsImage, version, sbxScript))
	return bin
}
