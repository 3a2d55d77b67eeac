package installed

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
)

var (
	comparison = regexp.MustCompile(`^(\^|~=?|==?|!=|[<>]=?|)v?(\d+(?:\.\d+)*)(\.[*xX])*$`)
	spaced     = regexp.MustCompile(`([<>=~^])\s+`)
)

// satisfies reports whether a version is in a range of npm's or pip's. It is for projects that have no lock file.
// It knows ranges of plain numbers, and takes any other, such as a tag or a URL, as met.
func satisfies(version, versionRange string) bool {
	for alternative := range strings.SplitSeq(spaced.ReplaceAllString(versionRange, "$1"), "||") {
		clauses := strings.Fields(strings.ReplaceAll(alternative, ",", " "))
		if slices.Contains(clauses, "-") || !slices.ContainsFunc(clauses, func(clause string) bool { return violates(version, clause) }) {
			return true
		}
	}
	return false
}

func violates(version, clause string) bool {
	parts, has := comparison.FindStringSubmatch(clause), numbers(version)
	if parts == nil || has == nil {
		exact, isPinned := strings.CutPrefix(clause, "==")
		return isPinned && has != nil && !sameVersion(version, strings.TrimPrefix(exact, "="))
	}
	operator, bound, isOpen := parts[1], numbers(parts[2]), parts[3] != ""
	// same compares the first n numbers.
	same := func(n int) bool { return slices.Equal(padded(has, n)[:n], padded(bound, n)[:n]) }
	size := max(len(has), len(bound))
	order := slices.Compare(padded(has, size), padded(bound, size))
	switch operator {
	case "^":
		firstNonZero := slices.IndexFunc(bound[:len(bound)-1], func(n int) bool { return n != 0 })
		if firstNonZero < 0 {
			firstNonZero = len(bound) - 1
		}
		return order < 0 || !same(firstNonZero+1)
	case "~":
		return order < 0 || !same(min(2, len(bound)))
	case "~=":
		return order < 0 || !same(len(bound)-1)
	case ">=":
		return order < 0
	case ">":
		return order <= 0
	case "<=":
		return order > 0
	case "<":
		return order >= 0
	}
	// To npm "1.2" is any 1.2.x, and to pip "==1.2" is 1.2.0.
	isEqual := order == 0 || (isOpen || len(operator) < 2) && same(len(bound))
	return isEqual == (operator == "!=")
}

// numbers returns those that a version begins with.
func numbers(version string) (all []int) {
	if end := strings.IndexFunc(version, func(r rune) bool { return r != '.' && (r < '0' || r > '9') }); end >= 0 {
		version = version[:end]
	}
	for part := range strings.SplitSeq(version, ".") {
		if n, err := strconv.Atoi(part); err == nil {
			all = append(all, n)
		}
	}
	return all
}

func padded(numbers []int, size int) []int {
	return slices.Concat(numbers, make([]int, max(0, size-len(numbers))))
}

var versionNoise = regexp.MustCompile(`(\.0)+$|[-_+!.](a|b|rc|post|dev)`)

// sameVersion compares two of Python's versions, which the names of directories spell with other separators.
func sameVersion(a, b string) bool {
	clean := func(version string) string { return normalName(versionNoise.ReplaceAllString(version, "$2")) }
	return a == b || clean(a) == clean(b)
}
