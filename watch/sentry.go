package watch

import (
	"cmp"
	"context"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// Bell rings when something changes in the directories that it listens to.
type Bell interface {
	// Listen reports false if the directory is there and cannot be listened to.
	Listen(dir string) bool
	// Sweep stops listening to the directories that have not been named since the last sweep.
	Sweep()
	Rung() <-chan struct{}
}

// Sighting is what a Sentry has seen.
type Sighting struct {
	// Risks have appeared or changed.
	Risks []Risk `json:"risks,omitempty"`
	// Moved says that a HEAD has. Branch and Head are those of the first work tree, where they can be read.
	Moved  bool   `json:"moved,omitempty"`
	Branch string `json:"branch,omitempty"`
	Head   string `json:"head,omitempty"`
}

// Sentry watches, at little cost, only git's refs and the risks at the top of a tree's repositories.
type Sentry struct {
	spec  Spec
	bell  Bell
	poked chan struct{}
	last  survey
}

type survey struct {
	Sighting
	// deaf says that some directory must be polled.
	deaf bool
	// stamps are those of risks, refs those of the HEADs, and subdirs names what could become a repository.
	stamps        map[Risk]string
	refs, subdirs string
	left          int
}

const (
	// maxSurveyed bounds the entries that one survey looks at, and maxSubdirs the directories that it checks for a repository.
	maxSurveyed, maxSubdirs = 10_000, 200
	// The pause after a survey keeps a busy tree from costing more than a twentieth of a core.
	surveyPause, surveyShare = 20 * time.Millisecond, 20
)

// NewSentry takes the tree as it is now for granted, and says where its HEAD stands. The caller must call Run.
func NewSentry(spec Spec, bell Bell) (*Sentry, Sighting) {
	s := &Sentry{spec: spec, bell: bell, poked: make(chan struct{}, 1)}
	s.last = s.survey()
	return s, s.last.Sighting
}

// Poke asks for another look, for what the bell cannot tell.
func (s *Sentry) Poke() { ring(s.poked) }

// Run reports until ctx ends.
func (s *Sentry) Run(ctx context.Context, report func(Sighting)) {
	defer s.bell.Sweep()
	// A new directory is not listened to, so it is looked at again a few times in case it becomes a repository.
	var again []time.Duration
	for {
		var timer <-chan time.Time
		if s.last.deaf {
			timer = time.After(time.Second)
		} else if len(again) > 0 {
			timer = time.After(again[0])
		}
		select {
		case <-s.bell.Rung():
			time.Sleep(quietSpell)
		case <-s.poked:
		case <-timer:
			again = again[min(1, len(again)):]
		case <-ctx.Done():
			return
		}
		began := time.Now()
		now := s.survey()
		pause := max(surveyPause, surveyShare*time.Since(began))
		for risk, stamp := range now.stamps {
			if s.last.stamps[risk] != stamp && stamp != "" {
				now.Risks = append(now.Risks, risk)
			}
		}
		if now.subdirs != s.last.subdirs {
			again = []time.Duration{50 * time.Millisecond, 250 * time.Millisecond, 2 * time.Second}
		}
		now.Risks = nearestFirst(now.Risks)
		if now.Moved, s.last = now.refs != s.last.refs, now; now.Moved || len(now.Risks) > 0 {
			report(now.Sighting)
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
	}
}

func (s *Sentry) survey() survey {
	defer s.bell.Sweep()
	v := survey{stamps: map[Risk]string{}, left: maxSurveyed}
	root, err := os.OpenRoot(s.spec.Root)
	if err != nil {
		return v
	}
	defer root.Close()
	trees := slices.Sorted(maps.Keys(s.spec.GitDirs))
	subdirs := s.enter(&v, root, ".")
	for _, dir := range subdirs[:min(len(subdirs), maxSubdirs)] {
		v.subdirs += dir + "/"
		if _, err := root.Lstat(dir + "/.git"); err != nil {
			continue
		}
		if reason := s.spec.Reason(dir+"/.git", true); reason != "" {
			s.stamp(&v, root, Risk{dir + "/.git", reason})
		} else {
			trees = append(trees, dir)
		}
	}
	slices.Sort(trees)
	for _, tree := range slices.Compact(slices.Insert(slices.DeleteFunc(trees, func(tree string) bool { return tree == "." }), 0, ".")) {
		if tree != "." {
			s.enter(&v, root, tree)
		}
		s.readHead(&v, s.spec.gitDirsOf(tree))
	}
	for _, file := range s.spec.exposedFiles(func(dir string) { s.listen(&v, dir) }) {
		if stamp := stampFile(file); stamp != ";" {
			v.stamps[Risk{Path: strings.TrimPrefix(file, s.spec.Root+"/"), Reason: byConfig}] = stamp
		}
	}
	return v
}

func (s *Sentry) listen(v *survey, dir string) { v.deaf = !s.bell.Listen(dir) || v.deaf }

// enter stamps the risks in a directory and in the risky ones below it, and returns its other directories.
func (s *Sentry) enter(v *survey, root *os.Root, dir string) (others []string) {
	if v.left <= 0 || strings.Count(dir, "/") > 8 {
		return nil
	}
	s.listen(v, filepath.Join(s.spec.Root, dir))
	for _, entry := range readDir(root, dir, v.left) {
		v.left--
		switch name := path.Join(dir, entry.Name()); {
		case s.spec.Reason(name, entry.IsDir()) != "":
			s.stamp(v, root, Risk{name, s.spec.Reason(name, entry.IsDir())})
		case !entry.IsDir() || entry.Name() == ".git" || slices.Contains(dependencies, entry.Name()):
		case s.spec.within(name) != "" || strings.HasPrefix(s.spec.HooksDir, name+"/"):
			s.enter(v, root, name)
		default:
			others = append(others, name)
		}
	}
	slices.Sort(others)
	return others
}

// stamp follows a risk to the files that matter: those of a nested repository, or where a link leads.
func (s *Sentry) stamp(v *survey, root *os.Root, risk Risk) {
	if _, done := v.stamps[risk]; done || v.left <= 0 {
		return
	}
	file := filepath.Join(s.spec.Root, risk.Path)
	info, err := root.Lstat(risk.Path)
	v.stamps[risk], v.left = "", v.left-1
	switch {
	case err != nil:
	case !info.IsDir():
		v.stamps[risk] = stampFile(file)
	case path.Base(file) == ".git":
		for _, obeyed := range obeyedIn(file, func(dir string) { s.listen(v, dir) }) {
			v.stamps[risk] += strings.TrimSuffix(stampFile(obeyed), ";")
		}
	default:
		s.listen(v, file)
		for _, entry := range readDir(root, risk.Path, v.left) {
			s.stamp(v, root, Risk{path.Join(risk.Path, entry.Name()), risk.Reason})
		}
	}
	for _, target := range s.spec.targets(risk) {
		s.listen(v, filepath.Join(s.spec.Root, path.Dir(target.Path)))
		s.stamp(v, root, target)
	}
}

// readHead adds where a work tree's HEAD stands in each of its git directories.
func (s *Sentry) readHead(v *survey, gitDirs []string) {
	for i, dir := range gitDirs {
		// The last of several is the common directory, whose HEAD is another work tree's.
		if s.listen(v, dir); i > 0 && i == len(gitDirs)-1 {
			break
		}
		id := strings.TrimSpace(string(readIn(dir, "HEAD", 1024)))
		ref, onBranch := strings.CutPrefix(id, "ref: ")
		if onBranch && filepath.IsLocal(ref) {
			id = cmp.Or(s.resolve(v, dir, ref), s.resolve(v, gitDirs[len(gitDirs)-1], ref))
		}
		v.refs += ref + " " + id + ";"
		if ref == "refs/heads/.invalid" {
			// The refs are in a reftable, which only says that it has changed.
			s.listen(v, filepath.Join(dir, "reftable"))
			v.refs += stampFile(filepath.Join(dir, "reftable", "tables.list"))
		} else if i == 0 && v.Branch+v.Head == "" {
			if branch, ok := strings.CutPrefix(ref, "refs/heads/"); ok {
				v.Branch = branch
			}
			if strings.Trim(id, "0123456789abcdef") == "" {
				v.Head = id
			}
		}
	}
}

func (s *Sentry) resolve(v *survey, gitDir, ref string) string {
	for dir := path.Dir(ref); dir != "."; dir = path.Dir(dir) {
		s.listen(v, filepath.Join(gitDir, dir))
	}
	if id := readIn(gitDir, ref, 1024); len(id) > 0 {
		return strings.TrimSpace(string(id))
	}
	before, _, found := strings.Cut(string(readIn(gitDir, "packed-refs", 16*maxSmallFile)), " "+ref+"\n")
	if !found {
		return ""
	}
	return before[strings.LastIndexByte(before, '\n')+1:]
}
