package server

import (
	"debug/elf"
	"runtime/debug"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// restDelay is how long after a request a guest gives back its memory. Most guests are idle most of the time.
const restDelay = 2 * time.Second

var rest = sync.OnceValue(func() *time.Timer { return time.AfterFunc(restDelay, shedMemory) })

// putOffRest is for each request.
func putOffRest() { rest().Reset(restDelay) }

func shedMemory() {
	debug.FreeOSMemory()
	unmapProgram()
}

// unmapProgram lets go of the program's own pages, most of which only its start has read.
// They stay in the kernel's cache, and come back as they are used.
func unmapProgram() {
	program, err := elf.Open("/proc/self/exe")
	if err != nil {
		return
	}
	defer program.Close()
	for _, part := range program.Progs {
		// Only a program with fixed addresses is where its file says, and has nothing written in those parts by a loader.
		if program.Type == elf.ET_EXEC && part.Type == elf.PT_LOAD && part.Flags&elf.PF_W == 0 {
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, uintptr(part.Vaddr), uintptr(part.Filesz), unix.MADV_DONTNEED) // it is only thrift
		}
	}
}
