package egress

import (
	"fmt"
	"testing"
	"time"
)

func TestAFloodOfConnectionsPushesOutNoRefusal(t *testing.T) {
	var log Log
	refused := Target{"a.example", 443}
	log.Add(Entry(refused, unlisted(refused)), time.Unix(1, 0))
	log.Add(Entry(refused, unlisted(refused)), time.Unix(2, 0))
	for i := range 2 * maxLogged {
		log.Add(Entry(Target{fmt.Sprint("host", i), 443}, nil), time.Unix(3, 0))
	}
	entries := log.Entries()
	if first := entries[0]; len(entries) != maxLogged+1 || first.Count != 2 || first.FirstAt.Unix() != 1 ||
		first.LastAt.Unix() != 2 || entries[1].Host != "host500" {
		t.Errorf("%d entries, beginning %+v", len(entries), entries[:2])
	}
}
