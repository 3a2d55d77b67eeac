package agentconfig

import (
	"slices"
)

// merge brings what the user has changed since base into the settings inside. A setting that has been changed there stands.
// Agents write to their own settings, so a copy that was only replaced while it is untouched would soon stay old for good.
func merge(base, users, inside *object) *object {
	merged := newObject()
	for _, name := range slices.Concat(users.names, inside.names) {
		was, wasThere := base.values[name]
		wanted, isWanted := users.values[name]
		now, isThere := inside.values[name]
		wasTable, _ := was.(*object)
		wantedTable, wantsTable := wanted.(*object)
		nowTable, isTable := now.(*object)
		switch {
		case isThere == wasThere && equal(now, was):
			if isWanted {
				merged.set(name, wanted)
			}
		case isTable && (wantsTable || !isWanted && wasTable != nil):
			merged.set(name, merge(orEmpty(wasTable), orEmpty(wantedTable), nowTable))
		case isThere:
			merged.set(name, now)
		}
	}
	return merged
}

func orEmpty(table *object) *object {
	if table == nil {
		return newObject()
	}
	return table
}
