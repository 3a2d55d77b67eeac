package toolconfig

import (
	"testing"

	"github.com/berth/berth/backends/toolchain"
)

// FuzzSettings checks that no file of the user's or of a project's can crash the host, which reads them for every sandbox.
func FuzzSettings(f *testing.F) {
	for _, s := range samples {
		f.Add([]byte(s.text))
	}
	f.Fuzz(func(_ *testing.T, data []byte) {
		parseNetrc(string(data))
		r := &reader{Request: Request{Lent: []string{corp}}}
		for _, m := range toolchain.Table {
			for _, file := range m.Files {
				settings, _ := parse(file.Format, data) // a broken file has none
				s := source{File: file, own: settings, project: settings}
				r.noteAddresses(m, s)
				r.carryFile(m, s)
			}
		}
		r.listRegistries()
	})
}
